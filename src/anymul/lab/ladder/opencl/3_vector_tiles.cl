// Each work-item keeps ROWS vectors of sums in registers, so one load of b feeds ROWS multiply-adds.
// A CPU likes wide vectors and groups of one; a GPU likes narrow vectors and many work-items.
//
// anymul: WIDTH = 4, 16
// anymul: ROWS = 8
// anymul: GROUP = 1, 64
// anymul: block = GROUP
// anymul: grid = cdiv(n, WIDTH * GROUP), cdiv(m, ROWS)
#define JOIN(name, width) name##width
#define WIDE(name, width) JOIN(name, width)
typedef WIDE(float, WIDTH) lanes;

kernel void matmul(int m, int n, int k, global const float *a, global const float *b, global float *c) {
    const long left = get_global_id(0) * WIDTH, top = get_global_id(1) * ROWS;

    if (top + ROWS > m || left + WIDTH > n) {  // a tile that crosses an edge goes element by element
        for (long row = top; row < min(top + ROWS, (long)m); row++)
            for (long column = left; column < min(left + WIDTH, (long)n); column++) {
                float sum = 0;
                for (long i = 0; i < k; i++) sum += a[row * k + i] * b[i * n + column];
                c[row * n + column] = sum;
            }
        return;
    }

    lanes sums[ROWS] = {0};
    for (long i = 0; i < k; i++) {
        const lanes from_b = WIDE(vload, WIDTH)(0, b + i * n + left);
#pragma unroll
        for (int row = 0; row < ROWS; row++) sums[row] += a[(top + row) * k + i] * from_b;
    }
#pragma unroll
    for (int row = 0; row < ROWS; row++) WIDE(vstore, WIDTH)(sums[row], 0, c + (top + row) * n + left);
}
