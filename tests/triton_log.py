"""A Triton kernel, for the tests on a GPU."""

try:
    import triton
    import triton.language as tl
except ImportError:
    pass
else:

    @triton.jit
    def log(source, target, count, BLOCK: tl.constexpr):
        at = tl.arange(0, BLOCK)
        tl.store(target + at, tl.log(tl.load(source + at, mask=at < count)), mask=at < count)
