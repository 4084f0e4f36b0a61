"""Short runs of the Muon example."""

import dataclasses

import pytest

from examples import muon


@pytest.mark.parametrize(("name", "max_loss"), [("text", 3.5), ("images", 0.9)])
def test_task_trains_and_plots(name, max_loss, tmp_path, capsys):
    task = dataclasses.replace(muon.TASKS[name], batch_size=4, step_count=80)
    losses = muon.train_model(task, "keras_opt.Muon", 0.01)
    assert losses[-1] < max_loss
    runs = {1.0: [float("nan")] * len(losses), 0.01: losses}
    curve = muon.select_best_curve(runs, 40, muon.Timing(first_step=2.0, step=0.5))
    assert (curve.rate, curve.steps[-1], curve.seconds[-1]) == (0.01, 40, 21.5)
    muon.print_summary({muon.BASELINE: curve})
    assert "reaches AdamW's final loss" in capsys.readouterr().out
    muon.plot_curves({muon.BASELINE: curve}, tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
