"""Try settings of a detector without a test image: on CIFAR-10's held-out images, against held-out outliers.

    python scripts/held_out.py aros "" "embedding=logits" "field=perceptron epochs=5" --benchmark cifar10

Each quoted variant is a list of settings, and gives a row of a Markdown table: the AUROC in percent when clean, half
attacked, and wholly attacked by ten annealed steps of PGD. A run of the same settings finds the training in the cache.
"""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import oodbench
from oodbench._util.cache import Cache
from oodbench._util.files import cache_directory, data_directory
from oodbench.data.loading import Data, hold_out
from oodbench.fitting.image_sets import name_outliers, outlier_loader
from oodbench.results.wording import percent


class HeldOut(oodbench.Protocol):
    """The ID test set is the part of the training split that nothing trains on."""

    def tests(self, materials):
        return [hold_out(materials.id.load("train"))[1], *materials.ood_tests()]


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("detector")
parser.add_argument("variants", nargs="+")
for option in ("--benchmark", "--preset", "--checkpoint", "--eps"):
    parser.add_argument(option, default=argparse.SUPPRESS)
parser.add_argument("--samples", type=int, default=128)
options = vars(parser.parse_args())
variants, test = options.pop("variants"), {"samples": options.pop("samples"), "eps": options.get("eps")}

inside = Data.named("cifar10", data_directory(None), Cache(cache_directory(None)))
outside = outlier_loader(name_outliers(inside, None, ()), inside, inside.load("train").shape, ())()
folder = TemporaryDirectory()
unseen, saved = Path(folder.name, "unseen.npy"), Path(folder.name, "detector.safetensors")
np.save(unseen, (255 * outside.validation.images()).round().byte().numpy())
test |= {"ood": unseen, "protocol": HeldOut, "attack": "pgd10", "set": {"attack.schedule": "annealed"}}

print("| `--set` | Clean | Half attacked | Attacked |\n|---|--:|--:|--:|")
for variant in variants:
    oodbench.fit(**options, id="cifar10", set=variant.split()).save(saved)
    clean, *_, worst = oodbench.run(load=saved, **test, audit=False, out=None).rows
    figures = (percent(row["auroc"]) for row in (clean, worst["half_attacked"], worst))
    print("|", " | ".join([f"`{variant}`" if variant else "the defaults", *figures]), "|", flush=True)
