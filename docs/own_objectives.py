"""Two objectives of a user's own, as examples.

    cssl-jax train --config=demo:moco,finetune --objective=docs/own_objectives.py:Rotation
    cssl-jax train --config=demo:byol,augneg --objective=docs/own_objectives.py:Align

A head has an `input_shape`, and is called with an input and `train`. Arrays have the axes
[view, image, ...]. `help(cssl_jax.Objective)` lists the other hooks.
"""

import flax.linen as nn
import jax.numpy as jnp
import optax

import cssl_jax


class Turns(nn.Module):
    input_shape: tuple

    @nn.compact
    def __call__(self, features, train):
        return nn.Dense(4)(features)


class Rotation(cssl_jax.Objective):
    """Tells by how many right angles a view was turned."""

    views = 1

    def heads(self, encoder):
        return {"turns": Turns((encoder.feature_dim,))}

    def loss(self, model, state, batch, key):
        turned = jnp.concatenate([jnp.rot90(batch.views, k, (2, 3)) for k in range(4)], axis=1)
        features, model = model.apply("encoder", turned, train=True)
        logits, model = model.apply("turns", features, train=True)
        labels = jnp.repeat(jnp.arange(4), len(batch.labels))
        loss = optax.softmax_cross_entropy_with_integer_labels(logits[0], labels).mean()
        return self.forward(model, {"rotation": loss})


class Projector(nn.Module):
    input_shape: tuple

    @nn.compact
    def __call__(self, features, train):
        return nn.Dense(16)(nn.relu(nn.Dense(64)(features)))


class Align(cssl_jax.TwoView):
    """Brings an image's views together, and spreads the images over the sphere.

    It has a `projector`, and returns that one's output as `embeddings`. So CaSSLe can add
    `distill(p, f)`, which is the negative cosine unless it is overridden, and AugNeg `repel`.
    """

    embedding_dim = 16

    def heads(self, encoder):
        return {"projector": Projector((encoder.feature_dim,))}

    def loss(self, model, state, batch, key):
        features, z, model = model.embed(batch.views, train=True)
        a, b = z / jnp.linalg.norm(z, axis=-1, keepdims=True)
        terms = {"align": -(a * b).sum(-1).mean(), "spread": jnp.log(jnp.exp(4 * a @ b.T).mean())}
        return self.forward(model, terms, features=features, embeddings=z)
