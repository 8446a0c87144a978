"""Files of every released format open. A sample holds a file's layout and scores; a formula stands for its weights."""

import json
import zlib
from pathlib import Path

import earlier_networks
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

import oodbench
from oodbench._util.cache import read_entry, write_entry

OF_MODELS, SAMPLES, SAMPLES_2, *LATER = (
    json.loads(Path(__file__).with_name(f"format-{name}.json").read_bytes()) for name in ("models", 1, 2, 3, 4)
)


def made_up(name, kind, shape):
    if kind == "identity":
        return torch.eye(*shape)
    if name.endswith("times"):
        return torch.linspace(0, 1, *shape)
    wave = torch.sin(torch.arange(torch.Size(shape).numel(), dtype=torch.float64) ** 2 + zlib.crc32(name.encode()))
    scale, middle = (127, 128) if kind == "uint8" else (0.2, name.endswith(("var", "std")))
    return (middle + scale * wave).reshape(shape).to(getattr(torch, kind))


def write_sample(sample, **changes):
    forms = {name: form.split() for name, form in sample["tensors"].items()}
    tensors = {name: made_up(name, kind, list(map(int, shape))) for name, (kind, *shape) in forms.items()}
    tensors["probe_scores"] = torch.tensor(sample["probe_scores"])
    save_file(tensors, "saved", {"facts": json.dumps(sample["facts"] | changes)})
    return tensors


@pytest.mark.parametrize("name", SAMPLES)
def test_format_1_gives_the_scores_that_it_was_saved_with(name):
    tensors = write_sample(SAMPLES[name])
    fitted = oodbench.load("saved")
    assert fitted.score(tensors["probes"] / 255).tolist() == pytest.approx(SAMPLES[name]["probe_scores"], rel=1e-3)
    assert fitted.threshold(1, conformal=False) == tensors["held_out"].max()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("name", OF_MODELS)
def test_a_users_model_is_read_as_it_was_when_its_detector_was_saved(name):
    tensors = write_sample(sample := OF_MODELS[name])
    fitted = oodbench.load("saved", backbone=getattr(earlier_networks, name.split()[0])())
    assert fitted.score(tensors["probes"] / 255).tolist() == pytest.approx(sample["probe_scores"], rel=1e-4)


def test_format_1_decodes_files_as_it_did():
    write_sample(SAMPLES["msp"])
    fitted, ramp = oodbench.load("saved"), 4 * np.arange(64, dtype=np.uint8).reshape(8, 8)
    # It showed the colours beneath transparent pixels, took 65,535 for white, and cut only what made a picture square.
    Image.fromarray(np.dstack([ramp, ramp, ramp, 255 - ramp])).save("transparent.png")
    Image.fromarray(16 * ramp.astype(np.uint16)).save("12-bit.png")
    Image.fromarray(np.pad(ramp, ((0, 0), (2, 2)))).save("wide.png")
    for file, wanted in {"transparent.png": ramp, "12-bit.png": np.round(ramp / 257 * 16), "wide.png": ramp}.items():
        np.testing.assert_array_equal(fitted.pixels(file)[0], wanted, file)
    assert "does not say whether" in fitted.doubts(conformal=True)[0]


def test_format_2_keeps_its_scores_its_unseen_images_and_its_decoding():
    tensors = write_sample(sample := SAMPLES_2["react"])
    fitted = oodbench.load("saved")
    assert fitted.score(tensors["probes"] / 255).tolist() == pytest.approx(sample["probe_scores"], rel=1e-4)
    assert fitted.threshold(1, conformal=False) == tensors["held_out"].max()
    assert fitted.threshold(0.5, conformal=True) == tensors["unseen"].median()
    Image.fromarray(np.full((8, 8), 4095, np.uint16)).save("white.png")
    assert (fitted.pixels("white.png") == 255).all()


@pytest.mark.parametrize("sample", [each["outlier-at"] for each in LATER], ids=["3", "4"])
def test_a_later_format_keeps_its_scores(sample):
    probes = write_sample(sample)["probes"]
    assert oodbench.load("saved").score(probes / 255).tolist() == pytest.approx(sample["probe_scores"], rel=1e-4)


def test_a_detector_saved_before_it_gained_a_setting_keeps_its_scores():
    (fitted := oodbench.fit(detector="gram", set={"by_confidence": False})).save("saved")
    entry, x = read_entry(Path("saved")), torch.rand(4, 1, 8, 8)
    del entry.facts["fitted"]["detector"]["settings"]["by_confidence"], entry.facts["state"]["values"]["by_confidence"]
    write_entry(Path("earlier"), entry)
    assert torch.equal(oodbench.load("earlier").score(x), fitted.score(x))
    assert not torch.equal(oodbench.fit(detector="gram").score(x), fitted.score(x))


def test_a_future_format_is_refused():
    write_sample(SAMPLES["msp"], format=99)
    with pytest.raises(oodbench.OodbenchError, match="has format 99"):
        oodbench.load("saved")
