"""Whole steps of the kinds that JAX users run on GPU clusters, each one device's share of the work."""

from collections.abc import Iterator
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from case import Case, Filled, bf16, f32, indices

BF = jnp.bfloat16
Dense, Conv, Embed = (partial(layer, dtype=BF) for layer in (nn.Dense, nn.Conv, nn.Embed))
Norm, RMS, Groups = (partial(layer, dtype=BF) for layer in (nn.LayerNorm, nn.RMSNorm, nn.GroupNorm))
Linear = partial(Dense, use_bias=False)
ADAMW = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(optax.cosine_decay_schedule(1e-4, 100_000)))


class Model(nn.Module):
    body: object

    @nn.compact
    def __call__(self, *arguments):
        return self.body(self, *arguments)


def stack(block, depth, x, remat=False):
    layer = nn.remat(Model, prevent_cse=False) if remat else Model
    layers = nn.scan(layer, variable_axes={"params": 0, "frozen": 0}, split_rngs={"params": True}, length=depth)
    return layers(lambda module, x, _: (block(module, x), None))(x, None)[0]


def filled(tree, scale, dtype=None):
    return jax.tree.map(lambda x: Filled(x.shape, dtype or x.dtype, 1 if x.dtype == jnp.int32 else scale), tree)


def training(loss, *batch, tx=ADAMW, ema=False, name=None):
    def step(state, frozen, *batch):
        def objective(params):
            held = {"params": params, "frozen": frozen, **state["stats"]}
            return Model(loss).apply(
                held, *batch, rngs={"dropout": jax.random.key(state["step"])}, mutable=["batch_stats"]
            )

        grads, stats = jax.grad(objective, has_aux=True)(state["params"])
        updates, opt = tx.update(grads, state["opt"], state["params"])
        params = optax.apply_updates(state["params"], updates)
        average = optax.incremental_update(params, state["ema"], 1e-4) if ema else None
        return {"params": params, "opt": opt, "ema": average, "stats": stats, "step": state["step"] + 1}

    found = jax.eval_shape(Model(loss).init, jax.random.key(0), *Case("", loss, batch).shapes())
    params, frozen = found.pop("params"), found.pop("frozen", {})
    state = {"params": filled(params, 0.02), "opt": filled(jax.eval_shape(tx.init, params), 0)}
    state |= {"ema": state["params"] if ema else None, "stats": filled(found, 0), "step": indices(below=1)}
    return Case(name or loss.__name__, step, (state, filled(frozen, 0.02), *batch), carries=True)


def inference(body, first, carries=False):
    params = filled(jax.eval_shape(Model(body).init, jax.random.key(0), *Case("", body, (first,)).shapes()), 0.02, BF)
    return Case(body.__name__, lambda x, params: Model(body).apply(params, x), (first, params), carries)


def xent(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), labels).mean()


def weight(m, name, *shape):
    if name.startswith("base"):  # of a pretrained model, not trained
        return m.variable("frozen", name, jnp.zeros, shape, BF).value
    return m.param(name, nn.initializers.normal(0.02), shape).astype(BF)


def transformer(x, mask=None, dropout=0.0):
    drop = nn.Dropout(dropout, deterministic=False)
    x += drop(nn.MultiHeadDotProductAttention(12, dtype=BF)(Norm()(x), mask=mask))
    return x + drop(Dense(768)(nn.gelu(Dense(3072)(Norm()(x)))))


def flash(x, head=64, causal=False):
    q, k, v = (t.reshape(*x.shape[:2], -1, head) for t in jnp.split(Dense(3 * x.shape[-1])(x), 3, -1))
    y = jax.nn.dot_product_attention(q, k, v, is_causal=causal, implementation="cudnn")
    return Dense(x.shape[-1])(y.reshape(x.shape))


def qkv(x, positions, groups, linear=Linear):
    q, k, v = (linear(n)(x).reshape(*x.shape[:2], -1, 128) for n in (x.shape[-1], 128 * groups, 128 * groups))
    angle = positions[..., None, None] * 500_000.0 ** -(jnp.arange(128) % 64 / 64)
    q, k = (t * jnp.cos(angle) + jnp.concatenate([-t[..., 64:], t[..., :64]], -1) * jnp.sin(angle) for t in (q, k))
    return q.astype(BF), k.astype(BF), v


def causal(x, groups, linear=Linear):
    q, k, v = qkv(RMS()(x), jnp.arange(x.shape[1]), groups, linear)
    y = jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation="cudnn")
    return x + linear(x.shape[-1])(y.reshape(x.shape)), (k, v)


def swiglu(x, hidden, linear=Linear):
    h = RMS()(x)
    return x + linear(x.shape[-1])(nn.silu(linear(hidden)(h)) * linear(hidden)(h))


def llama_pretrain(m, tokens, targets, width=3072, groups=8, hidden=8192):
    x = stack(lambda _, x: swiglu(causal(x, groups)[0], hidden), 8, Embed(32000, width)(tokens), remat=True)
    return xent(Linear(32000)(RMS()(x)), targets)


def gpt2_pretrain(m, tokens):
    embed = Embed(50304, 768)
    x = embed(tokens[:, :-1]) + weight(m, "position", 1024, 768)
    for _ in range(8):
        x = transformer(x, nn.make_causal_mask(tokens[:, :-1]), dropout=0.1)
    return xent(embed.attend(Norm()(x)), tokens[:, 1:])


def moe_pretrain(m, tokens, targets):
    def block(m, carry):
        x = causal(carry[0], 4)[0]
        h = RMS()(x)
        probs = nn.softmax(nn.Dense(8, use_bias=False)(h))
        gates, chosen = jax.lax.top_k(probs, 2)
        mask = nn.one_hot(chosen, 8, dtype=jnp.int32)
        slot = (mask.reshape(len(x), -1, 8).cumsum(1).reshape(mask.shape) * mask).sum(-1) - 1
        combine = jnp.einsum("bske,bskc->bsec", (gates[..., None] * mask).astype(BF), nn.one_hot(slot, 640, dtype=BF))
        h = jnp.einsum("bsec,bsd->ebcd", (combine > 0).astype(BF), h)
        gate, up = (jnp.einsum("ebcd,edf->ebcf", h, weight(m, name, 8, 2048, 2816)) for name in ("gate", "up"))
        h = jnp.einsum("ebcf,efd->ebcd", nn.silu(gate) * up, weight(m, "down", 8, 2816, 2048))
        return x + jnp.einsum("bsec,ebcd->bsd", combine, h), carry[1] + (probs.mean(1) * mask.mean((1, 2))).mean()

    x, balance = stack(block, 4, (Embed(32000, 2048)(tokens), jnp.zeros(())), remat=True)
    return xent(Linear(32000)(RMS()(x)), targets) + 0.64 * balance


def lora_finetune(m, tokens, targets):
    def adapted(width):
        return Model(lambda m, x: x @ weight(m, "base", x.shape[-1], width) + 2 * Linear(width)(Linear(16)(x)))

    x = weight(m, "base_in", 128256, 4096)[tokens]
    x = stack(lambda _, x: swiglu(causal(x, 8, adapted)[0], 14336, adapted), 8, x, remat=True)
    return xent(RMS()(x) @ weight(m, "base_out", 4096, 128256), targets)


def llm_prefill(m, tokens):
    x, cache = Embed(152064, 3584)(tokens), []
    for _ in range(8):
        x, kv = causal(x, 4)
        x, cache = swiglu(x, 18944), [*cache, kv]
    return Linear(152064)(RMS()(x[:, -1])).argmax(-1), cache


def llm_decode(m, state):
    tokens, positions, cache = state
    x, rows, updated = Embed(128256, 4096)(tokens[:, None]), jnp.arange(len(tokens)), []
    mask = (jnp.arange(2048) <= positions[:, None])[:, None, None]
    for keys, values in cache:
        q, k, v = qkv(RMS()(x), positions[:, None], 8)
        updated.append((keys.at[rows, positions].set(k[:, 0]), values.at[rows, positions].set(v[:, 0])))
        x += Linear(4096)(jax.nn.dot_product_attention(q, *updated[-1], mask=mask).reshape(x.shape))
        x = swiglu(x, 14336)
    logits, key = Linear(128256)(RMS()(x[:, 0])).astype(jnp.float32), jax.random.key(positions[0])
    return jax.random.categorical(key, logits / 0.7), (positions + 1) % 2048, updated


def vit_logits(m, images):
    x = Conv(768, (16, 16), 16)(images).reshape(len(images), -1, 768) + weight(m, "position", 196, 768)
    return Dense(1000)(Norm()(stack(lambda _, x: transformer(x), 12, x)).mean(1))


def resnet_train(m, images, labels):
    def conv(x, width, size, stride=1):
        return nn.BatchNorm(False, momentum=0.9, dtype=BF)(Conv(width, (size, size), stride, use_bias=False)(x))

    x = nn.max_pool(nn.relu(conv(images, 64, 7, 2)), (3, 3), (2, 2), "SAME")
    for width, depth in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for i in range(depth):
            stride = 2 if i == 0 and width > 64 else 1
            y = conv(nn.relu(conv(nn.relu(conv(x, width, 1)), width, 3, stride)), 4 * width, 1)
            x = nn.relu(y + (x if i else conv(x, 4 * width, 1, stride)))
    return xent(Dense(1000)(x.mean((1, 2))), labels)


def noised(m, x, width):
    t, noise = jax.random.uniform(m.make_rng("dropout"), (len(x), 1)), jax.random.normal(m.make_rng("dropout"), x.shape)
    angle = 1000 * t * 1e-4 ** (jnp.arange(128) / 128)
    time = Dense(width)(nn.silu(Dense(width)(jnp.concatenate([jnp.sin(angle), jnp.cos(angle)], -1))))
    return x + t[..., None, None] * (noise - x), noise - x, time


def dit_train(m, latents, labels):
    def block(_, x):
        norm = Norm(use_bias=False, use_scale=False)
        s1, b1, g1, s2, b2, g2 = jnp.split(Dense(6 * 1024)(condition)[:, None], 6, -1)
        x += g1 * flash(norm(x) * (1 + s1) + b1)
        return x + g2 * Dense(1024)(nn.gelu(Dense(4096)(norm(x) * (1 + s2) + b2)))

    x, target, time = noised(m, latents, 1024)
    condition = nn.silu(time + Embed(1000, 1024)(labels))
    x = Conv(1024, (2, 2), 2)(x).reshape(-1, 256, 1024) + weight(m, "position", 256, 1024)
    x = Dense(16)(Norm()(stack(block, 24, x, remat=True))).reshape(-1, 16, 16, 2, 2, 4)
    return optax.squared_error(x.swapaxes(2, 3).reshape(target.shape), target).mean()


def unet_train(m, images):
    def block(x, width):
        h = Conv(width, (3, 3))(nn.silu(Groups()(x))) + Dense(width)(nn.silu(time))[:, None, None]
        return Conv(width, (3, 3))(nn.silu(Groups()(h))) + (x if x.shape[-1] == width else Conv(width, (1, 1))(x))

    (x, target, time), skips = noised(m, images, 512), []
    x = Conv(128, (3, 3))(x)
    for width in (128, 256, 384):
        skips.append(block(x, width))
        x = Conv(width, (3, 3), 2)(skips[-1])
    x = block(x, 512)
    x = block(x + flash(Groups()(x).reshape(len(x), -1, 512)).reshape(x.shape), 512)
    for skip in reversed(skips):
        x = jax.image.resize(x, (*skip.shape[:3], x.shape[-1]), "nearest")
        x = block(jnp.concatenate([x, skip], -1), skip.shape[-1])
    return optax.squared_error(Conv(3, (3, 3))(nn.silu(Groups()(x))), target).mean()


def mesh_gnn_train(m, nodes, edges, senders, receivers, target):
    def net(*parts):
        return nn.LayerNorm()(nn.Dense(128)(nn.silu(nn.Dense(128)(jnp.concatenate(parts, -1)))))

    nodes, edges = net(nodes), net(edges)
    for _ in range(8):
        edges += net(edges, nodes[senders], nodes[receivers])
        nodes += net(nodes, jax.ops.segment_sum(edges, receivers, len(nodes)))
    return optax.squared_error(nn.Dense(3)(nodes), target).mean()


def pairformer_train(m, residues, bins):
    def block(_, z):
        for equation in ("ikc,jkc->ijc", "kic,kjc->ijc"):
            h = Norm()(z)
            a, b = (nn.sigmoid(Linear(128)(h)) * Linear(128)(h) for _ in range(2))
            z += nn.sigmoid(Linear(128)(h)) * Linear(128)(Norm()(jnp.einsum(equation, a, b)))
        for _ in range(2):
            h = Norm()(z)
            q, k, v = (Linear(128)(h).reshape(256, 256, 4, 32) for _ in range(3))
            y = nn.dot_product_attention(q, k, v, Linear(4)(h).transpose(2, 0, 1)[None]).reshape(z.shape)
            z = (z + Linear(128)(nn.sigmoid(Linear(128)(h)) * y)).swapaxes(0, 1)
        return swiglu(z, 512)

    offsets = jnp.clip(jnp.arange(256)[:, None] - jnp.arange(256), -32, 32) + 32
    z = Embed(21, 128)(residues)[:, None] + Embed(21, 128)(residues) + Linear(128)(nn.one_hot(offsets, 65))
    z = stack(block, 8, z, remat=True)
    return xent(Dense(64)(z + z.swapaxes(0, 1)), bins)


def ppo_update(m, frames, actions, old_logp, advantages, returns):
    x = frames / 255.0
    for width in (16, 32, 32):
        x = nn.max_pool(nn.Conv(width, (3, 3))(x), (3, 3), (2, 2), "SAME")
        for _ in range(2):
            x += nn.Conv(width, (3, 3))(nn.relu(nn.Conv(width, (3, 3))(nn.relu(x))))
    x = nn.relu(nn.Dense(256)(nn.relu(x).reshape(len(x), -1)))
    logp, value = nn.log_softmax(nn.Dense(18)(x)), nn.Dense(1)(x)[:, 0]
    ratio = jnp.exp(logp[jnp.arange(len(x)), actions] - old_logp)
    advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    gain = jnp.minimum(ratio * advantages, ratio.clip(0.8, 1.2) * advantages)
    return (optax.l2_loss(value, returns) - gain + 0.01 * (jnp.exp(logp) * logp).sum(-1)).mean()


def turbulence_rollout(vorticity):
    n = vorticity.shape[-1]
    kx, ky = jnp.fft.fftfreq(n, 1 / n)[:, None], jnp.fft.rfftfreq(n, 1 / n)
    k2, dt = kx**2 + ky**2, 2e-4

    def rate(w):
        psi = w / jnp.maximum(k2, 1)
        u, v, wx, wy = (jnp.fft.irfft2(1j * each) for each in (ky * psi, -kx * psi, kx * w, ky * w))
        return -jnp.fft.rfft2(u * wx + v * wy) * (k2 < (n / 3) ** 2) - 1e-4 * k2 * w

    final = jax.lax.fori_loop(0, 30, lambda _, w: w + dt * rate(w + dt / 2 * rate(w)), jnp.fft.rfft2(vorticity))
    return jnp.fft.irfft2(final)


def cases() -> Iterator[Case]:
    yield training(llama_pretrain, *[indices(4, 4096, below=32000)] * 2)
    small = partial(llama_pretrain, width=2048, groups=4, hidden=5632)
    yield training(small, *[indices(1, 16384, below=32000)] * 2, tx=optax.adafactor(1e-3), name="llama_long_context")
    yield training(gpt2_pretrain, indices(16, 1025, below=50257))
    yield training(moe_pretrain, *[indices(8, 2048, below=32000)] * 2)
    yield training(lora_finetune, *[indices(4, 2048, below=128256)] * 2)
    yield inference(llm_prefill, indices(4, 2048, below=152064))
    cache = [(bf16(48, 2048, 8, 128),) * 2] * 12
    yield inference(llm_decode, (indices(48, below=128256), indices(48, below=2048), cache), carries=True)
    images, labels = f32(128, 224, 224, 3), indices(128, below=1000)
    yield training(lambda m, x, y: xent(vit_logits(m, x), y), images, labels, name="vit_train")
    yield inference(vit_logits, bf16(512, 224, 224, 3))
    yield training(resnet_train, f32(256, 224, 224, 3), indices(256, below=1000), tx=optax.sgd(0.01, 0.9, True))
    yield training(dit_train, f32(64, 32, 32, 4), indices(64, below=1000), ema=True)
    yield training(unet_train, f32(32, 128, 128, 3), ema=True)
    links = [indices(360_000, below=60_000)] * 2
    yield training(mesh_gnn_train, f32(60_000, 12), f32(360_000, 7), *links, f32(60_000, 3), tx=optax.adam(1e-4))
    yield training(pairformer_train, indices(256, below=21), indices(256, 256, below=64))
    yield training(ppo_update, Filled((2048, 84, 84, 4), jnp.uint8, 256), indices(2048, below=18), *[f32(2048)] * 3)
    yield Case("turbulence_rollout", turbulence_rollout, (f32(2048, 2048),), carries=True)
