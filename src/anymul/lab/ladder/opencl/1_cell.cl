// One work-item for each element of the result. Neighbouring work-items take neighbouring columns.
//
// anymul: ROWS = 1, 4
// anymul: block = 16, ROWS
// anymul: grid = cdiv(n, 16), cdiv(m, ROWS)
kernel void matmul(int m, int n, int k, global const float *a, global const float *b, global float *c) {
    const long column = get_global_id(0), row = get_global_id(1);
    if (row >= m || column >= n) return;

    float sum = 0;
    for (long i = 0; i < k; i++) sum += a[row * k + i] * b[i * n + column];
    c[row * n + column] = sum;
}
