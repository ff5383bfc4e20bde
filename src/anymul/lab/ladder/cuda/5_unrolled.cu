// The same kernel with its loop over a tile unrolled. The addresses become constants, and the compiler can
// merge the reads of four steps and issue them ahead of the multiply-adds.
//
// anymul: BLOCK = 8, 16
// anymul: CELLS = 2, 4, 8
// anymul: entry = matmul<BLOCK, CELLS, BLOCK>
// anymul: block = BLOCK, BLOCK
// anymul: grid = cdiv(n, BLOCK * CELLS), cdiv(m, BLOCK * CELLS)
#include "4_several_cells.cu"
