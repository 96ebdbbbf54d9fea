"""Which draft model or head a worker's flags give it."""

import numpy as np
import pytest

from common.errors import SetupError
from paceline.pair.auto_draft import with_best_draft
from paceline.settings.build_worker_config import worker_config
from paceline.up.joint_choices import joint_choices
from tests.support import heads
from tests.support.heads import changed, mtp_alone
from tests.support.processes import run_paceline
from tests.support.settings import settings

WITH_MTP = heads.qwen35(has_head=True)
FILES = {
    "own": WITH_MTP,
    "plain": heads.qwen35(),
    "stripped": changed(WITH_MTP, tensors={"blk.4.nextn.eh_proj.weight": None}),
    "untapped": heads.qwen2(),
    "draft": heads.llama(),
    "mtp": mtp_alone(WITH_MTP),
    "eagle": heads.eagle3(),
    "dflash": heads.dflash(),
    "dspark": heads.dspark(),
    "gemma": heads.gemma4(),
    "assistant": heads.gemma4_assistant(),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("heads")
    for name, file in FILES.items():
        heads.write(folder / f"{name}.gguf", file)
    (folder / "broken.gguf").write_bytes(b"GGUF")
    return folder


@pytest.fixture
def configure(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(folder)
    return lambda line: worker_config(settings(line), tmp_path)


def drafter_of(config):
    kind = config.head.kind if config.head else "model"
    return config.drafter and f"{kind} {config.drafter.path.stem}"


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("own.gguf", "mtp own"),
        ("own.gguf --spec-type draft-mtp", "mtp own"),
        ("own.gguf --spec-type ngram-mod,draft-mtp", "mtp own"),
        ("own.gguf --spec-type draft-mtp --spec-type ngram-simple", "mtp own"),
        ("own.gguf -md auto", "mtp own"),
        ("own.gguf -md own.gguf", "mtp own"),
        ("own.gguf -md none", None),
        ("own.gguf --speculate off", None),
        ("own.gguf --spec-type none", None),
        ("own.gguf --spec-type ngram-mod", None),
        ("own.gguf -md draft.gguf", "model draft"),
        ("own.gguf -md eagle.gguf", "eagle3 eagle"),
        ("own.gguf --spec-type draft-eagle3", "eagle3 eagle"),
        ("plain.gguf", None),
        ("plain.gguf -md mtp.gguf", "mtp mtp"),
        ("plain.gguf -md own.gguf", "model own"),
        ("plain.gguf -md own.gguf --spec-type draft-mtp", "mtp own"),
        ("plain.gguf -md auto", "mtp mtp"),
        ("plain.gguf -md . --spec-type draft-dspark", "dspark dspark"),
        ("draft.gguf -md auto", "dspark dspark"),
        ("draft.gguf -md dspark.gguf --spec-type draft-dflash", "dspark dspark"),
        ("gemma.gguf --spec-type draft-mtp", "gemma4 assistant"),
    ],
)
def test_flags_and_headers_decide_what_drafts(configure, caplog, line, expected):
    config = configure(f"-m {line}")
    assert drafter_of(config) == expected
    assert config.target.loads_mtp == (line.startswith("own") and expected == "mtp own")
    assert not (config.draft and config.head)
    assert not caplog.records


@pytest.mark.parametrize(
    ("line", "expected", "warning"),
    [
        ("stripped.gguf", None, "is not used: the header names MTP layers, but"),
        ("untapped.gguf --spec-type draft-eagle3", None, "draft-eagle3 head: none was found"),
        ("own.gguf -md dflash.gguf --spec-type draft-eagle3", "dflash dflash", "but is used"),
        ("own.gguf -ngld 0", "mtp own", "is placed with that"),
        ("plain.gguf -md broken.gguf", None, "is truncated"),
    ],
)
def test_what_cannot_be_as_asked_gets_one_line(configure, caplog, line, expected, warning):
    assert drafter_of(configure(f"-m {line}")) == expected
    (message,) = caplog.messages
    assert warning in message


@pytest.mark.parametrize("name", ["mtp", "eagle", "dflash", "assistant"])
def test_a_head_is_refused_as_the_model(configure, name):
    with pytest.raises(SetupError, match=r"is a trained draft head .* as -md"):
        configure(f"-m {name}.gguf")


def test_a_named_head_that_does_not_fit_ends_the_command_with_one_line(folder):
    done = run_paceline("plan", "-m", folder / "untapped.gguf", "-md", folder / "eagle.gguf")
    assert done.returncode == 2
    (line,) = done.stderr.splitlines()
    assert "EAGLE-3 head" in line
    assert line.endswith("which llama.cpp cannot tap in a qwen2 model")


def test_a_head_that_would_write_past_the_vocabulary_is_refused(configure, tmp_path):
    stray = changed(heads.eagle3(is_reduced=True), tensors={"d2t": np.arange(240, 272)})
    with pytest.raises(SetupError, match=f"it drafts token {heads.SIZE}, which is not in"):
        configure(f"-m plain.gguf -md {heads.write(tmp_path / 'stray.gguf', stray)}")


def test_the_draft_models_flags_apply_to_a_head(configure):
    flags = "-ctkd q8_0 -td 3 -tbd 5 --spec-draft-n-ubatch 64 --rope-freq-base 9"
    eagle = configure(f"-m plain.gguf -md eagle.gguf -ngld 0 -devd none {flags}").head.model
    assert (eagle.gpu_layers, eagle.devices, eagle.rope) == (0, (), ())
    own = configure(f"-m own.gguf {flags}").head.model
    assert own.rope == (("rope_freq_base", 9),)
    for model in (eagle, own):
        found = model.key_type, model.threads, model.batch_threads, model.micro_batch_size
        assert found == ("q8_0", 3, 5, 64)
    assert configure(f"-m gemma.gguf -md assistant.gguf {flags}").head.model.key_type == "f16"


@pytest.mark.usefixtures("configure")
def test_each_of_several_workers_gets_the_head_that_auto_finds(tmp_path):
    line = "-m plain.gguf -md auto -c 512"
    for variables in joint_choices([settings(line)] * 2, tmp_path):
        own = settings("-m plain.gguf", **{"PACELINE_MODEL_DRAFT": "auto"} | variables)
        config = with_best_draft(worker_config(own, tmp_path), [own], tmp_path)
        assert drafter_of(config) == "mtp mtp"
