"""From files to augmented views: sources, scenarios, the loader and augmentation."""

from cssl_jax.data.augment.recipe import Augment, crop_and_flip
from cssl_jax.data.augment.views import Views
from cssl_jax.data.batch import Batch
from cssl_jax.data.dataset import UNLABELLED, Dataset, DataSettings
from cssl_jax.data.loader import Loader
from cssl_jax.data.scenarios import Data, Scenario, Task
