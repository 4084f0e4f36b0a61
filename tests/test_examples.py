"""Short runs of the examples produce the results that they describe."""

import keras
import numpy as np
import pytest

import keras_opt
from examples import (
    fine_tuning,
    graph_training,
    learned_rate,
    multi_worker,
    text_classifier,
    transformer,
    word_embeddings,
)


def test_text_classifier_accuracy_matches_stock(monkeypatch):
    monkeypatch.setattr(text_classifier, "BUCKET_COUNT", 2**14)
    (_, stock_accuracy), (_, fused_accuracy) = (
        text_classifier.train_and_evaluate(module.AdamW(text_classifier.LEARNING_RATE), 2)
        for module in (keras.optimizers, keras_opt)
    )
    assert fused_accuracy > 0.7
    assert fused_accuracy > stock_accuracy - 0.02


def test_graph_training_converges():
    assert graph_training.train_and_evaluate() > 0.85


def test_learned_rate_increases_and_loss_decreases():
    (first_rate, first_loss), *_, (last_rate, last_loss) = learned_rate.optimize_learning_rate()
    assert last_rate > 5 * first_rate
    assert last_loss < first_loss / 2


def test_fine_tuning_unfreezes_layers_and_resumes():
    updated_layers, accuracy, resumes_exactly = fine_tuning.run_fine_tuning()
    assert [len(names) for names in updated_layers] == [1, 2, 3, 4, 4, 4]
    assert accuracy > 0.85
    assert resumes_exactly


def test_killed_job_resumes_to_same_weights():
    uninterrupted, resumed = multi_worker.compare_jobs()
    assert [report["first_step"] for report in uninterrupted + resumed] == [0, 0, 30, 30]
    assert len({report["weights"] for report in uninterrupted + resumed}) == 1


def test_transformer_bfloat16_loss_matches_float32(tmp_path, monkeypatch):
    monkeypatch.setattr(transformer, "EVALUATION_COUNT", 2)
    float32_losses, bfloat16_losses = (
        transformer.train_model(keras_opt, policy, 60) for policy in ("float32", "bfloat16")
    )
    assert float32_losses[-1] < 3
    assert bfloat16_losses[-1] == pytest.approx(float32_losses[-1], 0.02)
    transformer.plot_loss_curves(
        {"a": dict.fromkeys("wxyz", float32_losses), "b": dict.fromkeys("wxyz", bfloat16_losses)},
        60,
        tmp_path / "plot.png",
    )
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_word_embeddings_converge_with_dense_and_lazy_updates():
    losses = [word_embeddings.train_model(400, lazy=lazy)["loss"] for lazy in (False, True)]
    assert max(losses) < 0.97 * np.log(word_embeddings.CANDIDATE_COUNT)
