import jax
import keras
import numpy as np
import pytest
from keras import layers
from keras.optimizers import SGD, LossScaleOptimizer

import jmp_scaling as js
from tests.helpers import error

X = np.random.default_rng(0).normal(size=(64, 16)).astype("float32")
Y = (X[:, 0] > 0).astype("int32")
FIT = dict(batch_size=32, shuffle=False, verbose=0)


def compiled(optimizer, kind=keras.Model, **options):
    keras.utils.set_random_seed(0)
    x = inputs = keras.Input((16,))
    x = layers.Dense(32, "tanh", kernel_regularizer="l2", name="hidden")(x)
    x = layers.Dropout(0.1)(layers.BatchNormalization()(x))
    model = kind(inputs, layers.Dense(2, name="head")(x))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer, loss, metrics=["accuracy"], **options)
    return model


def changes(model, **options):
    before = model.get_weights()
    history = model.fit(X, Y, **FIT, **options).history
    return [new - old for new, old in zip(model.get_weights(), before, strict=True)], history


@pytest.mark.parametrize(
    ("policy", "is_scaled", "bound"),
    [
        ("mixed_float16", True, 5e-3),
        ("mixed_bfloat16", True, 4e-2),
        ("mixed_bfloat16", False, 4e-2),
    ],
)
def test_fit_follows_float32_with_callbacks_and_metrics(policy, is_scaled, bound):
    options = dict(epochs=2, validation_data=(X, Y), class_weight={0: 1.0, 1: 3.0})
    options["callbacks"] = [keras.callbacks.LearningRateScheduler(lambda epoch: 0.1 / (1 + epoch))]
    expected, logs = changes(compiled(SGD()), **options)
    model = compiled(LossScaleOptimizer(SGD()) if is_scaled else SGD(), steps_per_execution=2)
    js.keras.autocast(model, policy)
    found, history = changes(model, **options)
    assert 1e-5 < error(found, expected) < bound
    assert history.keys() == logs.keys()
    np.testing.assert_allclose(history["val_loss"], logs["val_loss"], rtol=bound)


def test_a_skipped_step_changes_nothing_and_the_scale_has_a_floor():
    model = compiled(LossScaleOptimizer(SGD(), initial_scale=2.0))
    js.keras.autocast(model, "mixed_float16")
    before = model.get_weights()
    model.fit(X * 1e9 * np.inf, Y, epochs=2, **FIT)
    jax.tree.map(np.testing.assert_array_equal, model.get_weights(), before)
    assert model.optimizer.dynamic_scale.numpy() == 1


def test_a_saved_model_is_plain_keras_and_resumes(tmp_path):
    model = compiled(
        LossScaleOptimizer(keras.optimizers.Adam(), dynamic_growth_steps=1, initial_scale=4)
    )
    js.keras.autocast(model, "mixed_float16")
    model.fit(X, Y, **FIT)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.optimizer.dynamic_scale.numpy() == 16
    mixed = model.predict(X, verbose=0)
    assert 1e-5 < error(mixed, loaded.predict(X, verbose=0)) < 2e-3
    js.keras.autocast(loaded, "mixed_float16")
    np.testing.assert_array_equal(loaded.predict(X, verbose=0), mixed)
    loaded.fit(X, Y, **FIT)
    assert loaded.optimizer.iterations.numpy() == 4


def test_rules_match_the_paths_of_variables_and_a_second_call_replaces_the_first():
    model = compiled(SGD())
    model.get_layer("hidden").trainable = False
    expected = model.predict(X, verbose=0)
    js.keras.autocast(model, "mixed_bfloat16")
    js.keras.autocast(
        model, "mixed_bfloat16", rules=dict.fromkeys(["^hidden/kernel", "^head/kernel"], "float32")
    )
    np.testing.assert_allclose(model.predict(X, verbose=0), expected, atol=1e-6)


def test_what_would_train_wrongly_is_refused():
    with pytest.raises(TypeError, match="compile"):
        js.keras.autocast(keras.Sequential(), "mixed_bfloat16")
    for policy, rules in ("mixed_float16", None), ("mixed_bfloat16", {"head": "float16"}):
        with pytest.raises(ValueError, match="LossScaleOptimizer"):
            js.keras.autocast(compiled(SGD()), policy, rules=rules)
    model = compiled(LossScaleOptimizer(SGD()))
    js.keras.autocast(model, "mixed_float16")
    model.compile("sgd", "sparse_categorical_crossentropy")
    with pytest.raises(ValueError, match="LossScaleOptimizer"):
        model.fit(X, Y, **FIT)

    class OwnStep(keras.Model):
        def train_step(self, state, data):
            return {}, state

    js.keras.autocast(model := compiled(SGD(), OwnStep), "mixed_bfloat16")
    with pytest.raises(TypeError, match="would run in float32"):
        model.fit(X, Y, **FIT)


@pytest.mark.parametrize("is_trained", [False, True])
def test_explain_names_the_variables_and_leaves_the_model_usable(is_trained):
    js.keras.autocast(model := compiled(SGD()), "mixed_bfloat16")
    if is_trained:
        model.fit(X, Y, **FIT)
    hidden, head = js.keras.explain(model, "mixed_bfloat16")(X, Y).rows
    assert hidden.name.endswith("hidden/kernel") and head.result_dtype == "float32"
    assert np.isfinite(model.fit(X, Y, **FIT).history["loss"]).all()
