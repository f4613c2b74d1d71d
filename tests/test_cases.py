"""Real exports and known corners give the stored answers, and broken models are refused with their cause."""

import onnx
import pytest

import onnxloom
from support.cases import case_folders, case_settings, data_sets, feeds_of
from support.models import assert_same


def each_case(*kinds):
    return pytest.mark.parametrize("folder", case_folders(*kinds), ids=lambda folder: folder.name)


@each_case("exports", "corners")
def test_case_gives_its_stored_answers(folder, engine):
    settings, model, stored = case_settings(folder), onnx.load(folder / "model.onnx"), data_sets(folder)
    session = onnxloom.InferenceSession(model, engine=engine)
    assert stored
    for inputs, outputs in stored:
        assert_same(session.run(None, feeds_of(model, inputs)), outputs, settings["rtol"], settings["atol"])


@each_case("broken")
def test_broken_case_is_refused_with_its_cause(folder, engine):
    with pytest.raises(onnxloom.OnnxLoomError) as refusal:
        session = onnxloom.InferenceSession(folder / "model.onnx", engine=engine)
        for inputs, _ in data_sets(folder):
            session.run(None, {info.name: value for info, value in zip(session.get_inputs(), inputs, strict=False)})
    message = str(refusal.value).replace(str(folder), "").replace(folder.name, "").lower()
    assert any(word in message for word in case_settings(folder)["mentions"]), message
    assert len(message) < 600
