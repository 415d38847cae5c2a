import pytest


@pytest.fixture
def quick(tmp_path, monkeypatch):
    """The settings of a short sweep of one model, which draws no plots."""
    monkeypatch.setattr("mtp_experiments.api.save_plots", lambda *_: None)
    return {"sample": 3, "max_tokens": 12, "backend": "cpu", "dtype": "bf16", "threads": 1, "out": tmp_path / "run"}
