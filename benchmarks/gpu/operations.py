"""Single operations, against which the rates in `deskpod.pods.measured` can be held."""

import random
from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
from case import Case, Filled, bf16, f32, indices
from jax import lax

M = 1 << 20


def label(*parts: object) -> str:
    return "_".join(map(str, parts))


def products() -> Iterator[Case]:
    cubes = [(side, side, side) for side in (256, 512, 1024, 2048, 4096, 8192, 16384)]
    of_layers = [(16384, 4096, 11008), (4096, 16384, 11008), (4096, 2560, 1024), (8192, 768, 3072), (768, 8192, 3072)]
    thin = [(rows, 8192, 8192) for rows in (1, 16, 128, 512)] + [(65536, side, side) for side in (64, 256, 1024)]
    odd = [(4096, 4096, 50257), (4095, 4097, 4099), (8192, 64, 8192), (256, 262144, 256)]
    for m, k, n in cubes + of_layers + thin + odd:
        yield Case(label("product_bf16", m, k, n), jnp.matmul, (bf16(m, k), bf16(k, n)))
    for m, k, n in [*cubes[2:6], *of_layers[:1], *thin[-2:]]:
        yield Case(label("product_f32", m, k, n), jnp.matmul, (f32(m, k), f32(k, n)))
    for side in (2048, 8192):
        square = side, side
        yield Case(label("product_highest", side), partial(jnp.matmul, precision="highest"), (f32(*square),) * 2)
        yield Case(label("product_f64", side), jnp.matmul, (Filled(square, jnp.float64),) * 2, is_wide=True)
        for dtype, scale, result in ((jnp.float8_e4m3fn, 1, jnp.bfloat16), (jnp.int8, 100, jnp.int32)):
            multiply = partial(jnp.einsum, "mk,nk->mn", preferred_element_type=result)
            yield Case(label("product", dtype.dtype, side), multiply, (Filled(square, dtype, scale),) * 2)
    batches = [(64, 2048, 128, 2048), (64, 2048, 2048, 128), (384, 512, 64, 512), (384, 512, 512, 64)]
    for b, m, k, n in [*batches, (65536, 16, 16, 16), (M, 3, 3, 3), (64, 512, 2048, 1024), (1024, 1, 128, 4096)]:
        yield Case(label("batched", b, m, k, n), jnp.matmul, (bf16(b, m, k), bf16(b, k, n)))
    for groups in (8, 64):

        def ragged(x, w):
            return lax.ragged_dot(x, w, jnp.full(len(w), len(x) // len(w)))

        yield Case(label("ragged", groups), ragged, (bf16(16384, 2048), bf16(groups, 2048, 1024)))


def drawn_products() -> Iterator[Case]:
    """Of seeded shapes and orders of axes. Only cuBLAS is tried, since tuning Triton's kernels takes long."""
    draw, sides = random.Random(0), [128, 320, 512, 768, 1024, 1280, 2048, 2560, 4096, 5120, 7168, 8192, 14336, 32768]
    kinds = [(jnp.bfloat16, jnp.bfloat16)] * 70 + [(jnp.float32,) * 2] * 20 + [(jnp.float8_e4m3fn, jnp.bfloat16)] * 20
    for number, (dtype, result) in enumerate(kinds):
        size = dict(zip("mkn", draw.choices(sides, k=3), strict=True))
        first, second = draw.choice([("mk", "kn"), ("mk", "nk"), ("km", "kn")] if dtype == result else [("mk", "nk")])
        multiply = partial(jnp.einsum, f"{first},{second}->mn", preferred_element_type=result)
        factors = tuple(Filled(tuple(size[axis] for axis in axes), dtype) for axes in (first, second))
        name = label("drawn", number, dtype.dtype, first, second, *size.values())
        yield Case(name, multiply, factors, options={"xla_gpu_enable_triton_gemm": False})


def convolutions() -> Iterator[Case]:
    """A batch, a side, the channels in and out, a window, a stride, and the groups."""
    shapes = [(128, 224, 3, 64, 7, 2, 1), (128, 56, 64, 64, 3, 1, 1), (128, 28, 128, 128, 3, 1, 1)]
    shapes += [(128, 14, 256, 256, 3, 1, 1), (32, 64, 512, 512, 3, 1, 1), (128, 56, 64, 256, 1, 1, 1)]
    shapes += [(128, 56, 128, 128, 7, 1, 128), (32, 256, 16, 16, 3, 1, 1)]
    for shape in shapes:
        batch, side, into, out, window, stride, groups = shape
        convolve = partial(
            lax.conv_general_dilated,
            window_strides=(stride, stride),
            padding="SAME",
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
            feature_group_count=groups,
        )

        def backward(x, w, dy, convolve=convolve):
            return jax.vjp(convolve, x, w)[1](dy)

        for kind in (bf16, f32) if into in (64, 512) else (bf16,):
            x, w = kind(batch, side, side, into), kind(window, window, into // groups, out)
            dy = kind(batch, side // stride, side // stride, out)
            yield Case(label("convolution", kind.__name__, *shape), convolve, (x, w))
            yield Case(label("convolution_backward", kind.__name__, *shape), backward, (x, w, dy))


def attention() -> Iterator[Case]:
    shapes = [(length, 128, True) for length in (512, 2048, 4096, 16384)]
    for length, size, is_causal in [*shapes, (1024, 64, True), (4096, 64, True), (256, 64, False), (4096, 128, False)]:
        attend = partial(jax.nn.dot_product_attention, is_causal=is_causal, implementation="cudnn")

        def both(q, k, v, dy, attend=attend):
            return jax.vjp(attend, q, k, v)[1](dy)

        each = bf16(16384 // length, length, 32, size)
        yield Case(label("attention", length, size, is_causal), attend, (each,) * 3)
        yield Case(label("attention_both", length, size, is_causal), both, (each,) * 4)
    queries, keys = bf16(4, 4096, 64, 128), bf16(4, 4096, 8, 128)
    attend = partial(jax.nn.dot_product_attention, is_causal=True, implementation="cudnn")
    yield Case("attention_grouped", partial(with_gradient, attend), (queries, queries, keys, keys))


def with_gradient(function, cotangent, *arguments):
    result, pull_back = jax.vjp(function, *arguments)
    return result, pull_back(lax.optimization_barrier(cotangent))


def layers() -> Iterator[Case]:
    """What lies between a network's products, each with its gradient."""

    def norm(x, scale):
        wide = x.astype(jnp.float32)
        return (wide * lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + 1e-6) * scale).astype(x.dtype)

    def rotate(x):
        angles = jnp.arange(x.shape[1])[:, None, None] / 1e4 ** jnp.linspace(0, 1, x.shape[-1] // 2)
        first, second = jnp.split(x, 2, -1)
        sine, cosine = jnp.sin(angles), jnp.cos(angles)
        return jnp.concatenate([first * cosine - second * sine, second * cosine + first * sine], -1).astype(x.dtype)

    def masked(x):
        return jax.nn.softmax(jnp.where(jnp.tri(x.shape[-1], dtype=bool), x.astype(jnp.float32), -1e9)).astype(x.dtype)

    def entropy(x):
        labels = jax.nn.one_hot(jnp.arange(len(x)), x.shape[1])
        return -(jax.nn.log_softmax(x.astype(jnp.float32)) * labels).sum(-1).astype(x.dtype)

    def dropout(x):
        return x * jax.random.bernoulli(jax.random.key(x[0, 0].astype(int)), 0.9, x.shape)

    def adam(state, gradient):
        mean, square = 0.9 * state[1] + 0.1 * gradient, 0.99 * state[2] + 0.01 * gradient**2
        return state[0] - 1e-5 * mean / (jnp.sqrt(jnp.abs(square)) + 1e-8), mean, square

    def quantize(x, scale):
        narrow = jnp.clip(x / scale, -448, 448).astype(jnp.float8_e4m3fn)
        return narrow, narrow.T, jnp.abs(x).max()

    for rows, width in ((4096, 2560), (16384, 768), (16384, 8192)):
        x, scale = bf16(rows, width), f32(width)
        functions = {
            "norm": (norm, x, x, scale),
            "layer_norm": (
                lambda x, scale, bias: jax.nn.standardize(x) * scale + bias,
                f32(rows, width),
                x,
                scale,
                scale,
            ),
            "gate": (lambda a, b: jax.nn.silu(a) * b, x, x, x),
            "gelu": (lambda x, bias: jax.nn.gelu(x + bias), x, x, bf16(width)),
            "dropout": (dropout, x, x),
            "rotate": (rotate, *[bf16(rows // 2048, 2048, width // 128, 128)] * 2),
            "masked": (masked, *[bf16(rows // 512, width // 2, width // 2)] * 2),
            "entropy": (entropy, bf16(rows // 4), bf16(rows // 4, 16 * width)),
            "batch_norm": (partial(jax.nn.standardize, axis=(0, 1, 2)), *[f32(rows // 128, 32, 32, width // 16)] * 2),
        }
        for name, (function, *arguments) in functions.items():
            yield Case(label(name, rows, width), partial(with_gradient, function), tuple(arguments))
        yield Case(label("adam", rows, width), adam, ((f32(rows, width),) * 3, x), carries=True)
        yield Case(label("quantize", rows, width), quantize, (x, f32()))
        yield Case(label("narrow", rows, width), lambda x: x.astype(jnp.bfloat16), (f32(rows, width),))
        yield Case(label("squares", rows, width), lambda x: jnp.sum(x * x), (f32(rows, width),))
        stack = partial(lax.dynamic_update_index_in_dim, axis=0)
        yield Case(label("stack", rows, width), stack, (bf16(4, rows, width), x, indices(below=4)), carries=True)


def repeated(function, times: int):
    def apply(x):
        for _ in range(times):
            x = function(x) + 0.5
        return x

    return apply


def elements() -> Iterator[Case]:
    for size in (1 << 10, 1 << 16, M, 4 * M, 16 * M, 256 * M):
        yield Case(label("add", size), jnp.add, (f32(size), f32(size)))
    yield Case("add_bf16", jnp.add, (bf16(256 * M), bf16(256 * M)))
    yield Case("gelu_bf16", jax.nn.gelu, (bf16(256 * M),))
    yield Case("fill", lambda x: jnp.broadcast_to(x, (256 * M,)), (f32(),))
    functions = {"multiply": lambda x: x * x, "divide": lambda x: 1.5 / x, "power": lambda x: x**x}
    functions |= {f.__name__: f for f in (jnp.exp, jnp.log, jnp.tanh, jnp.sin, jnp.sqrt, lax.rsqrt, lax.erf)}
    for name, function in functions.items():
        yield Case(label("many", name), repeated(function, 32), (f32(64 * M, scale=0.1),))
    for name in ("multiply", "divide", "exp"):
        wide = Filled((16 * M,), jnp.float64, 0.1)
        yield Case(label("many_f64", name), repeated(functions[name], 32), (wide,), is_wide=True)
    for name in ("bits", "normal"):
        draw = partial(getattr(jax.random, name), shape=(256 * M,))
        yield Case(label("random", name), lambda seed, draw=draw: draw(jax.random.key(seed)), (indices(below=9),))


def reductions_and_moves() -> Iterator[Case]:
    for rows, columns in ((16384, 16384), (4 * M, 64), (64, 4 * M)):
        for axis in (0, 1):
            yield Case(label("sum", rows, columns, axis), partial(jnp.sum, axis=axis), (f32(rows, columns),))
        yield Case(label("softmax", rows, columns), jax.nn.softmax, (bf16(rows, columns),))
        yield Case(label("transpose", rows, columns), jnp.transpose, (bf16(rows, columns),))
        yield Case(label("cumsum", rows, columns), partial(jnp.cumsum, axis=1), (f32(rows, columns),))
    yield Case("argmax", partial(jnp.argmax, axis=1), (f32(4096, 65536),))
    yield Case("standardize", jax.nn.standardize, (bf16(65536, 4096),))
    yield Case("swap_heads", partial(jnp.swapaxes, axis1=1, axis2=2), (bf16(16, 4096, 32, 128),))
    yield Case("concatenate", lambda a, b: jnp.concatenate([a, b], -1), (bf16(2 * M, 64),) * 2)
    yield Case("pad", partial(jnp.pad, pad_width=1), (f32(512, 512, 512),))
    yield Case("roll", lambda x: jnp.roll(x, 1, 0) + jnp.roll(x, 1, 1) + jnp.roll(x, 1, 2), (f32(512, 512, 512),))

    def pool(x):
        return lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")

    yield Case("pool", pool, (f32(128, 112, 112, 64),))
    yield Case("pool_backward", jax.grad(lambda x: pool(x).sum()), (f32(128, 112, 112, 64),))


def look_ups() -> Iterator[Case]:
    """Into a table of so many rows, of so many elements, so many times."""
    shapes = [(32768, 4096, 32768), (M, 64, 2 * M), (16 * M, 4, 16 * M), (128 * M, 1, 32 * M), (4096, 1, 32 * M)]
    for shape in shapes:
        rows, width, count = shape
        at = indices(count, below=rows)
        for kind in (f32, bf16) if width > 4 else (f32,):
            table, name = kind(rows, width), label(kind.__name__, *shape)
            yield Case(label("gather", name), lambda table, at: table[at], (table, at))
            yield Case(label("scatter", name), lambda t, at, x: t.at[at].add(x), (table, at, kind(count, width)), True)


def libraries() -> Iterator[Case]:
    for shape in ((1, 65536), (1, 16 * M), (64, 131072), (4096, 4096), (262144, 64)):
        yield Case(label("sort", *shape), jnp.sort, (f32(*shape),))
        yield Case(label("argsort", *shape), jnp.argsort, (f32(*shape),))
    for *shape, k in ((64, 131072, 8), (64, 131072, 64), (65536, 64, 2), (4096, 4096, 32)):
        yield Case(label("top", *shape, k), partial(lax.top_k, k=k), (f32(*shape),))
    for shape, axes in (((65536, 1024), 1), ((64, M), 1), ((64, 1024, 1024), 2), ((512,) * 3, 3), ((384,) * 3, 3)):
        transform = partial(jnp.fft.fftn, axes=range(-axes, 0))
        yield Case(label("fft", *shape, axes), transform, (Filled(shape, jnp.complex64),))
    yield Case("real_fft", jnp.fft.rfftn, (f32(512, 512, 512),))
    for shape in ((1, 1024, 1024), (1, 4096, 4096), (4096, 32, 32), (32, 256, 256)):
        for solve in (lax.linalg.cholesky, lax.linalg.lu, lax.linalg.qr, lax.linalg.eigh, lax.linalg.svd):

            def solved(x, solve=solve):
                return solve(x + x.mT + 4 * x.shape[-1] * jnp.eye(x.shape[-1]))

            yield Case(label(solve.__name__, *shape), solved, (f32(*shape),))
        yield Case(label("triangular", *shape), lax.linalg.triangular_solve, (f32(*shape),) * 2)


def loops() -> Iterator[Case]:
    def kernels(count, x):
        for _ in range(count):
            x = lax.optimization_barrier(jnp.sin(x))
        return x

    def multiplied(x, w):
        return lax.fori_loop(0, 1000, lambda _, x: x @ w, x)

    def until(x):
        return lax.while_loop(lambda c: c[0] < 1000 + c[1][0] * 0, lambda c: (c[0] + 1, jnp.sin(c[1])), (0.0, x))

    def choices(x):
        return lax.fori_loop(0, 1000, lambda _, x: lax.cond(x[0] > 0, jnp.sin, jnp.cos, x), x)

    yield Case("kernels_1000", partial(kernels, 1000), (f32(1024),))
    for count in (1, 4, 16):
        yield Case(
            label("loop_1000", count),
            lambda x, count=count: lax.fori_loop(0, 1000, lambda _, x: kernels(count, x), x),
            (f32(1024),),
        )
    yield Case("loop_1000_products", multiplied, (bf16(128, 256), bf16(256, 256, scale=1 / 16)))
    yield Case("until_1000", until, (f32(1024),))
    yield Case("choices_1000", choices, (f32(1024),))
    for leaves in (1, 100, 1000):
        yield Case(label("leaves", leaves), lambda tree: [tree[0] + 1, *tree[1:]], ([f32(8)] * leaves,), True)


def cases() -> Iterator[Case]:
    groups = [loops, elements, layers, reductions_and_moves, look_ups, drawn_products, attention]
    for group in (*groups, products, convolutions, libraries):
        yield from group()
