// A block copies a tile of each operand to shared memory, where each element is then read TILE times.
// Elements past an edge are stored as zeros, so the inner loop needs no test.
//
// anymul: TILE = 8, 16, 32
// anymul: block = TILE, TILE
// anymul: grid = cdiv(n, TILE), cdiv(m, TILE)
__global__ void matmul(int m, int n, int k, const float *a, const float *b, float *c) {
    __shared__ float a_tile[TILE][TILE], b_tile[TILE][TILE];
    const int x = threadIdx.x, y = threadIdx.y;
    const long column = blockIdx.x * TILE + x, row = blockIdx.y * TILE + y;

    float sum = 0;
    for (long start = 0; start < k; start += TILE) {
        a_tile[y][x] = row < m && start + x < k ? a[row * k + start + x] : 0;
        b_tile[y][x] = start + y < k && column < n ? b[(start + y) * n + column] : 0;
        __syncthreads();
        for (int i = 0; i < TILE; i++) sum += a_tile[y][i] * b_tile[i][x];
        __syncthreads();
    }
    if (row < m && column < n) c[row * n + column] = sum;
}
