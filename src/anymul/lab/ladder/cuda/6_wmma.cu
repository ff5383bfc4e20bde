// Tensor cores. Each warp keeps 4 x 4 fragments of 16 x 16 sums, and a block has 2 x WARPS of them.
// Operands pass through shared memory, where zeros fill out the edges.
//
// anymul: dtype = float16
// anymul: result = float32
// anymul: WARPS = 1, 2
// anymul: DEPTH = 32, 64
// anymul: block = 64 * WARPS
// anymul: grid = cdiv(n, 64 * WARPS), cdiv(m, 128)
#include <cuda_fp16.h>
#include <mma.h>

using namespace nvcuda::wmma;
constexpr int ROWS = 128, COLUMNS = 64 * WARPS, THREADS = 64 * WARPS;
constexpr int PADDING = 8;  // puts the rows of a fragment in different banks

// Copy the piece of a matrix that starts at (top, left), eight elements to a thread at a time.
template <int HEIGHT, int WIDTH>
__device__ void copy(half (*tile)[WIDTH + PADDING], const half *from, int rows, int columns, long top, long left) {
    const bool is_whole = columns % 8 == 0 && top + HEIGHT <= rows && left + WIDTH <= columns;
    from += top * columns + left;
    if (is_whole) {
#pragma unroll
        for (int turn = 0; turn < HEIGHT * WIDTH / (8 * THREADS); turn++) {
            const int i = 8 * (turn * THREADS + threadIdx.x), y = i / WIDTH, x = i % WIDTH;
            *reinterpret_cast<uint4 *>(&tile[y][x]) = *reinterpret_cast<const uint4 *>(from + long(y) * columns + x);
        }
    } else {
        for (int i = threadIdx.x; i < HEIGHT * WIDTH; i += THREADS) {
            const int y = i / WIDTH, x = i % WIDTH;
            tile[y][x] = top + y < rows && left + x < columns ? from[long(y) * columns + x] : __float2half(0);
        }
    }
}

__global__ void __launch_bounds__(THREADS)
matmul(int m, int n, int k, const half *__restrict__ a, const half *__restrict__ b, float *c) {
    __shared__ __align__(32) half a_tile[ROWS][DEPTH + PADDING];
    __shared__ __align__(32) half b_tile[DEPTH][COLUMNS + PADDING];
    __shared__ __align__(32) float finished[THREADS / 32][16 * 16];
    const int warp = threadIdx.x / 32, y = warp / WARPS * 64, x = warp % WARPS * 64;
    const long top = blockIdx.y * ROWS, left = blockIdx.x * COLUMNS;

    fragment<accumulator, 16, 16, 16, float> sums[16];
#pragma unroll
    for (int i = 0; i < 16; i++) fill_fragment(sums[i], 0.0f);

    for (long start = 0; start < k; start += DEPTH) {
        copy<ROWS, DEPTH>(a_tile, a, m, k, top, start);
        copy<DEPTH, COLUMNS>(b_tile, b, k, n, start, left);
        __syncthreads();
#pragma unroll
        for (int step = 0; step < DEPTH; step += 16) {
            fragment<matrix_a, 16, 16, 16, half, row_major> from_a[4];
            fragment<matrix_b, 16, 16, 16, half, row_major> from_b[4];
#pragma unroll
            for (int i = 0; i < 4; i++) {
                load_matrix_sync(from_a[i], &a_tile[y + 16 * i][step], DEPTH + PADDING);
                load_matrix_sync(from_b[i], &b_tile[step][x + 16 * i], COLUMNS + PADDING);
            }
#pragma unroll
            for (int i = 0; i < 16; i++) mma_sync(sums[i], from_a[i / 4], from_b[i % 4], sums[i]);
        }
        __syncthreads();
    }

    // A fragment can only be stored whole, so it goes through shared memory on its way to an edge of c.
#pragma unroll
    for (int i = 0; i < 16; i++) {
        store_matrix_sync(finished[warp], sums[i], 16, mem_row_major);
        __syncwarp();
        for (int element = threadIdx.x % 32; element < 16 * 16; element += 32) {
            const long row = top + y + i / 4 * 16 + element / 16, column = left + x + i % 4 * 16 + element % 16;
            if (row < m && column < n) c[row * n + column] = finished[warp][element];
        }
        __syncwarp();
    }
}
