// Each thread keeps CELLS x CELLS sums in registers, so 2 * CELLS reads of shared memory feed CELLS * CELLS
// multiply-adds. A thread's elements lie BLOCK apart, so neighbouring threads take neighbouring columns.
//
// anymul: BLOCK = 8, 16
// anymul: CELLS = 2, 4, 8
// anymul: entry = matmul<BLOCK, CELLS, 1>
// anymul: block = BLOCK, BLOCK
// anymul: grid = cdiv(n, BLOCK * CELLS), cdiv(m, BLOCK * CELLS)
template <int BLOCK, int CELLS, int UNROLL>
__global__ void __launch_bounds__(BLOCK * BLOCK)
matmul(int m, int n, int k, const float *a, const float *b, float *c) {
    __shared__ float a_tile[BLOCK * CELLS][BLOCK], b_tile[BLOCK][BLOCK * CELLS];
    const int x = threadIdx.x, y = threadIdx.y;
    const long left = blockIdx.x * BLOCK * CELLS + x, top = blockIdx.y * BLOCK * CELLS + y;

    float sums[CELLS][CELLS] = {};
    for (long start = 0; start < k; start += BLOCK) {
        for (int i = 0; i < CELLS; i++) {
            const long row = top + i * BLOCK, column = left + i * BLOCK;
            a_tile[y + i * BLOCK][x] = row < m && start + x < k ? a[row * k + start + x] : 0;
            b_tile[y][x + i * BLOCK] = start + y < k && column < n ? b[(start + y) * n + column] : 0;
        }
        __syncthreads();
#pragma unroll UNROLL
        for (int step = 0; step < BLOCK; step++)
            for (int i = 0; i < CELLS; i++)
                for (int j = 0; j < CELLS; j++)
                    sums[i][j] += a_tile[y + i * BLOCK][step] * b_tile[step][x + j * BLOCK];
        __syncthreads();
    }
#pragma unroll
    for (int i = 0; i < CELLS; i++)
#pragma unroll
        for (int j = 0; j < CELLS; j++) {
            const long row = top + i * BLOCK, column = left + j * BLOCK;
            if (row < m && column < n) c[row * n + column] = sums[i][j];
        }
}
