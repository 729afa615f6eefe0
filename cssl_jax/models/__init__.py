"""Networks. Every module takes arrays shaped [view, image, ...] and a `train` flag."""

from cssl_jax.models.heads import MLP, Whitening
from cssl_jax.models.model import ADAPTERS, WHITENING, Model
from cssl_jax.models.resnet import ResNet
from cssl_jax.models.transformer import Transformer
from cssl_jax.models.vit import ViT
