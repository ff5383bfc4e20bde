// One thread for each element of the result. Neighbouring threads take neighbouring columns, so a warp reads
// one element of a and one contiguous piece of b at each step.
//
// anymul: ROWS = 4, 8, 16
// anymul: block = 32, ROWS
// anymul: grid = cdiv(n, 32), cdiv(m, ROWS)
__global__ void matmul(int m, int n, int k, const float *a, const float *b, float *c) {
    const long column = blockIdx.x * blockDim.x + threadIdx.x;
    const long row = blockIdx.y * blockDim.y + threadIdx.y;
    if (row >= m || column >= n) return;

    float sum = 0;
    for (long i = 0; i < k; i++) sum += a[row * k + i] * b[i * n + column];
    c[row * n + column] = sum;
}
