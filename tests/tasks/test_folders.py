"""Saving costs no file of the user's and leaves no old model in use. Loading takes a dtype."""

import errno
import json
import shutil
import zipfile

import keras
import pytest
from helpers import ROOT, assert_close, numpy, small_model, token_batch

import keras_transformer as kt
from keras_transformer.tasks import model_folder
from keras_transformer.tasks.folder import is_ctranslate2

FIXTURES = ROOT / "tests/fixtures"
FOLDERS = ["imported-v2/marian", "tasks-v2/classify", "tasks-v2/tag", "tasks-v2/embed"]
FOLDERS += ["generator-v2"]
NAMES = """model.keras translator.json task.json checkpoint_config.json tokenizer.model
    target_tokenizer.model tokenizer.json tokenizer_config.json chat_template.jinja""".split()


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


@pytest.fixture(scope="module")
def tasks():
    return {name: kt.load(FIXTURES / name) for name in FOLDERS}


@pytest.fixture
def global_policy():
    yield keras.config.set_dtype_policy
    keras.config.set_dtype_policy("float32")


@pytest.mark.parametrize("name", NAMES)
def test_a_users_file_with_one_of_our_names_is_refused(name, tasks, tmp_path):
    (tmp_path / name).write_text('{"format_version": 1, "text": "mine"}')
    before = files_of(tmp_path)
    for task in tasks.values():
        with pytest.raises(kt.InputError, match=f"{name} would be lost"):
            task.save(tmp_path, overwrite=True)
    assert files_of(tmp_path) == before


@pytest.mark.parametrize("name", ["tokenizer.json", "task.json", "chat_template.jinja"])
def test_so_is_one_beside_a_model_of_ours(name, tasks, tmp_path):
    folder = shutil.copytree(FIXTURES / FOLDERS[0], tmp_path / "model")
    (folder / name).write_text("mine")
    before = files_of(folder)
    with pytest.raises(kt.InputError, match=f"{name} would be lost"):
        tasks[FOLDERS[0]].save(folder, overwrite=True)
    assert files_of(folder) == before


def test_other_files_and_the_same_tokenizer_may_be_there(tokenizer, tmp_path):
    tokenizer.save(tmp_path / "tokenizer.model")
    (tmp_path / "notes.txt").write_text("mine")
    translator = kt.Translator(small_model(400), tokenizer)
    translator.save(tmp_path, overwrite=True)
    assert_close(kt.load(tmp_path).model.get_weights(), translator.model.get_weights(), 0)
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_model_of_any_task_leaves_nothing_of_the_one_before(tasks, tmp_path):
    for name in (FOLDERS[0], "generator-v2", *FOLDERS[1:4], FOLDERS[0]):
        tasks[name].save(tmp_path, overwrite=True)
        assert files_of(tmp_path).keys() == files_of(FIXTURES / name).keys() & set(NAMES)


@pytest.mark.parametrize("kind", ["", "classify-", "embed-", "generator-"])
def test_a_ctranslate2_export_is_not_written_over(kind, tasks, tmp_path):
    export = FIXTURES / f"ctranslate2-{kind}v2"
    folder = shutil.copytree(export, tmp_path / "export")
    for task in tasks.values():
        with pytest.raises(kt.InputError, match="holds a CTranslate2 export"):
            task.save(folder, overwrite=True)
    assert files_of(folder) == files_of(export)


def test_nor_is_an_export_to_transformers(tasks, tmp_path):
    classifier = tasks["tasks-v2/classify"]
    kt.export_transformers(classifier, tmp_path)
    with pytest.raises(kt.InputError, match="holds a checkpoint of Transformers"):
        classifier.save(tmp_path, overwrite=True)


def test_a_model_that_an_earlier_release_wrote_over_an_export_answers(tasks, tmp_path):
    for source in ("ctranslate2-v2", FOLDERS[0]):
        shutil.copytree(FIXTURES / source, tmp_path, dirs_exist_ok=True)
    assert not is_ctranslate2(tmp_path)
    assert_close(kt.load(tmp_path).model.get_weights(), tasks[FOLDERS[0]].model.get_weights(), 0)


def test_settings_cannot_name_other_files_for_removal(tasks, tmp_path):
    folder = shutil.copytree(FIXTURES / "tasks-v2/tag", tmp_path / "model")
    settings = json.loads((folder / "task.json").read_text())
    settings["checksums"] |= {"notes.txt": "", "../notes.txt": ""}
    (folder / "task.json").write_text(json.dumps(settings))
    for place in (folder, tmp_path):
        (place / "notes.txt").write_text("mine")
    tasks[FOLDERS[0]].save(folder, overwrite=True)
    assert len([*tmp_path.rglob("notes.txt")]) == 2


@pytest.mark.matrix
@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("name", FOLDERS)
def test_each_task_loads_in_another_dtype(name, is_large, tasks, monkeypatch):
    monkeypatch.setattr(model_folder, "_LARGE", 0 if is_large else 2**28)
    model = type(tasks[name]).load(FIXTURES / name, dtype="bfloat16").model
    body, stored = (getattr(each, "encoder", each) for each in (model, tasks[name].model))
    assert body.compute_dtype == body.token_embedding.variable_dtype == "bfloat16"
    assert_close(body.weights, stored.weights, 2**-8)  # bfloat16 has 8 binary digits.


def test_a_global_policy_is_followed_unless_a_dtype_is_given(tokenizer, tmp_path, global_policy):
    model, (inputs, _) = small_model(400), token_batch()
    kt.Translator(model, tokenizer).save(tmp_path)
    global_policy("mixed_bfloat16")
    mixed = kt.load(tmp_path).model
    assert mixed.dtype_policy.name == "mixed_bfloat16"
    assert_close(mixed.get_weights(), model.get_weights(), 0)
    assert_close(mixed(inputs), small_model(400, dtype="mixed_bfloat16")(inputs), 0)
    assert (numpy(mixed(inputs)) != numpy(model(inputs))).any()
    assert_close(kt.load(tmp_path, dtype=keras.DTypePolicy("float32")).model(inputs), model(inputs))
    with pytest.raises(kt.InputError, match="`dtype` must be one of"):
        kt.load(tmp_path, dtype="int8")


@pytest.mark.slow
@pytest.mark.parametrize("is_large", [False, True])
def test_a_quantized_model_stays_so_in_another_dtype(is_large, tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(model_folder, "_LARGE", 0 if is_large else 2**28)
    model, (inputs, _) = small_model(400), token_batch()
    model.quantize("int8")
    kt.Translator(model, tokenizer).save(tmp_path)
    loaded = kt.load(tmp_path, dtype="mixed_bfloat16").model
    assert loaded.token_embedding.dtype_policy.name == "int8_from_mixed_bfloat16"
    assert_close(loaded(inputs), model(inputs), 0.05)


def test_a_model_loads_while_the_temporary_folder_is_full(tmp_path, monkeypatch):
    stored = ROOT / "tests/fixtures/tasks-v2/embed"
    (embedder := kt.load(stored)).save(tmp_path / "new")

    def fail(*arguments, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(zipfile.ZipFile, "extractall", fail)
    monkeypatch.setattr(zipfile.ZipFile, "extract", fail)
    assert "assets/" in zipfile.ZipFile(stored / "model.keras").namelist()
    assert "assets/" not in zipfile.ZipFile(tmp_path / "new/model.keras").namelist()
    for folder in (stored, tmp_path / "new"):
        assert (kt.load(folder).embed(["a"]) == embedder.embed(["a"])).all()
