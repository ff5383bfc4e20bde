// Still one thread for each element. With b stored by columns, both operands of a dot product are contiguous,
// and one load fetches four terms.
//
// anymul: layout = nt
// anymul: COLUMNS = 4, 8, 16
// anymul: block = COLUMNS, 256 // COLUMNS
// anymul: grid = cdiv(n, COLUMNS), cdiv(m, 256 // COLUMNS)
__global__ void matmul(int m, int n, int k, const float *a, const float *b, float *c) {
    const long column = blockIdx.x * blockDim.x + threadIdx.x;
    const long row = blockIdx.y * blockDim.y + threadIdx.y;
    if (row >= m || column >= n) return;
    a += row * k;
    b += column * k;

    // A vector load needs a 16-byte address, which every row has only if k is a multiple of four.
    const int vectors = k % 4 == 0 ? k / 4 : 0;
    float sum = 0;
    for (int i = 0; i < vectors; i++) {
        const float4 x = reinterpret_cast<const float4 *>(a)[i], y = reinterpret_cast<const float4 *>(b)[i];
        sum += x.x * y.x + x.y * y.y + x.z * y.z + x.w * y.w;
    }
    for (int i = 4 * vectors; i < k; i++) sum += a[i] * b[i];
    c[row * n + column] = sum;
}
