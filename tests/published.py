"""Pretrained models for tests: loading one by its path alone, and a hub on this machine."""

import hashlib
import http.server
import threading
import urllib.parse

import jax
import numpy as np
import tiny

from cssl_jax.data.settings import DataSettings
from cssl_jax.export.onnx import to_onnx
from cssl_jax.models import pretrained, state_dicts
from cssl_jax.models.model import Model
from cssl_jax.models.registry import EncoderSettings

COMMIT = "0123456789" * 4


def load(source, size=0, **keys):
    """As `adapt` loads it, with all that the model can fill in left open."""
    encoder = EncoderSettings("auto", str(source), pooling="auto", **keys)
    loaded = pretrained.load(encoder, DataSettings(image_size=size, mean=(), std=()))
    return loaded, loaded.model


def random_weights(encoder, size):
    return state_dicts.to_torch(Model().add("encoder", encoder.build(size), jax.random.key(1)))


def small_resnet():
    return random_weights(EncoderSettings(depths=(1,), width=6, stem="small"), 8)


def shaken(net):
    """With random norms, biases and layer scales, whose defaults would hide mistakes."""
    import torch

    torch.manual_seed(0)
    for tensor in net.parameters():
        tensor.data += 0.1 * torch.randn(tensor.shape)
    return net.eval()


def assert_same_features(source, theirs, sizes):
    """Ours at each size, and at the last those of a small model's ONNX graph too."""
    import onnxruntime
    import torch

    for size in sizes:
        images = np.random.default_rng(0).normal(size=(2, 3, size, size)).astype(np.float32)
        with torch.no_grad():
            expected = theirs(torch.from_numpy(images)).flatten(1).numpy()
        model = load(source, size)[1]
        found = jax.jit(tiny.encode)(model, np.moveaxis(images, 1, -1)[None])
        print(f"At {size} px the largest error is {abs(found - expected).max():.1e}.")
        assert np.ptp(expected, axis=0).max() > 0.01
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4)
    if len(tiny.flat(model)) < 10**6:
        session = onnxruntime.InferenceSession(to_onnx(model, size, {}))
        [found] = session.run(["features"], {"images": images})
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4)


class Hub(http.server.ThreadingHTTPServer):
    """Every model there has the files of `folder`. `faults` has a status and a code by file."""

    def __init__(self, tmp_path, monkeypatch):
        from huggingface_hub import constants

        super().__init__(("127.0.0.1", 0), _Files)
        self.folder, self.asked, self.faults = tmp_path / "served", [], {}
        self.folder.mkdir()
        address = f"http://127.0.0.1:{self.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub-cache"))
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()


class _Files(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        revision, name = map(urllib.parse.unquote, self.path.split("/")[-2:])
        self.server.asked.append((name, revision))
        file = self.server.folder / name
        usual = (200, None) if file.exists() else (404, "EntryNotFound")
        status, code = self.server.faults.get(name, usual)
        content = file.read_bytes() if status == 200 else b""
        self.send_response(status)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("Content-Length", len(content))
        if code:
            self.send_header("X-Error-Code", code)
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *arguments):
        pass
