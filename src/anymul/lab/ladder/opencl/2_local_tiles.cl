// A work-group copies a tile of each operand to local memory, where each element is then read TILE times.
// Elements past an edge are stored as zeros, so the inner loop needs no test.
//
// anymul: TILE = 8, 16
// anymul: block = TILE, TILE
// anymul: grid = cdiv(n, TILE), cdiv(m, TILE)
kernel void matmul(int m, int n, int k, global const float *a, global const float *b, global float *c) {
    local float a_tile[TILE][TILE], b_tile[TILE][TILE];
    const int x = get_local_id(0), y = get_local_id(1);
    const long column = get_global_id(0), row = get_global_id(1);

    float sum = 0;
    for (long start = 0; start < k; start += TILE) {
        a_tile[y][x] = row < m && start + x < k ? a[row * k + start + x] : 0;
        b_tile[y][x] = start + y < k && column < n ? b[(start + y) * n + column] : 0;
        barrier(CLK_LOCAL_MEM_FENCE);
#pragma unroll
        for (int i = 0; i < TILE; i++) sum += a_tile[y][i] * b_tile[i][x];
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    if (row < m && column < n) c[row * n + column] = sum;
}
