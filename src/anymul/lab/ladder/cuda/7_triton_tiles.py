# A program for each tile of the result. Triton maps it to threads, shared memory and tensor cores.
# With SPLITS above 1, several programs share a tile's K, which helps when there are too few tiles to fill
# the GPU. They add into a zeroed result in order of arrival, so the last bits may vary from run to run.
#
# anymul: dtype = float16
# anymul: result = float32
# anymul: ROWS = 64, 128
# anymul: COLUMNS = 64, 128
# anymul: DEPTH = 64
# anymul: SPLITS = 1, 4
# anymul: require = ROWS >= COLUMNS
# anymul: grid = cdiv(m, ROWS), cdiv(n, COLUMNS), SPLITS
# anymul: zeroed = SPLITS > 1
# anymul: options = {"num_warps": 8 if ROWS * COLUMNS > 8192 else 4, "num_stages": 3}
import triton
import triton.language as tl


@triton.jit
def matmul(  # type: ignore[no-untyped-def]
    m, n, k, a, b, c, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, SPLITS: tl.constexpr
):
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)[None, :]

    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range(tl.program_id(2), tl.cdiv(k, DEPTH), SPLITS):
        inner = step * DEPTH + tl.arange(0, DEPTH)
        across, down = inner[None, :], inner[:, None]
        from_a = tl.load(a + rows * k + across, (rows < m) & (across < k), other=0)
        from_b = tl.load(b + down.to(tl.int64) * n + columns, (down < k) & (columns < n), other=0)
        sums = tl.dot(from_a, from_b, sums)

    elements, inside = c + rows * n + columns, (rows < m) & (columns < n)
    if SPLITS == 1:
        tl.store(elements, sums, inside)
    else:
        tl.atomic_add(elements, sums, inside, sem="relaxed")
