"""The tokens that end a reasoning, with real vocabularies."""

from common.model_file.gguf_header import GgufHeader
from common.protocol.messages import Job
from gateway.output.sections import sections_of
from gateway.prompt.child import run_task
from gateway.prompt.encoder import PromptEncoder
from gateway.prompt.tasks import Prepare
from gateway.reasoning import Reasoning
from gateway.request import ChatPrompt, Format
from tests.gateway.prompt.test_formats import FINAL, OSS, with_control_tokens
from tests.gateway.prompt.test_prompts import card_of
from tests.gateway.prompt.test_templates import SOURCES
from tests.support.requests import user
from tests.support.tools import TEMPLATES
from worker.slots.slot import Slot
from worker.startup import load_worker_vocabulary

NEXT = "<|end|><|start|>assistant"


def prepare(card, message):
    reasoning = Reasoning(budget=1, budget_message=message)
    task = Prepare(ChatPrompt(user("Hi")), Format("format", {"type": "object"}), reasoning)
    encoder = PromptEncoder(card)
    return encoder.vocabulary, run_task(task, encoder)


def test_markers_are_forced_as_control_tokens_that_the_grammar_takes(small_model):
    names = ["start", "channel", "message", "constrain", "end", "call", "return"]
    header = with_control_tokens(small_model, [f"<|{name}|>" for name in names])
    card = card_of(small_model, header=header, chat_template=SOURCES[OSS])
    vocabulary, result = prepare(card, " <|im_end|>")
    job = Job(
        id="a",
        prompt=[1],
        max_tokens=99,
        shows_tags=True,
        tags=result.tags,
        sections=sections_of(result.syntax),
        reasoning_budget=result.budget,
    )
    slot = Slot(0, job, load_worker_vocabulary(GgufHeader.from_bytes(header)), 0.0)
    slot.set_grammar(slot.vocabulary.grammars.compile(result.grammar, [], job.tags).result())
    for token in vocabulary.tokenize("<|channel|>analysis<|message|>So", parse_control=True):
        slot.append(token)
    forced = slot.budget.forced
    assert "".join(map(slot.append, forced)) == " <|im_end|>" + NEXT + FINAL
    assert [vocabulary.text(token) for token in forced if token < 17] == [
        f"<|{name}|>" for name in ("end", "start", "channel", "message")
    ]
    assert slot.sampler.constraint.mask(())[vocabulary.tokenize("{", parse_control=False)[0]]
    assert not slot.budget.forced
    assert not slot.finish_reason


def test_sentencepiece_puts_no_space_into_the_markers():
    card = card_of(TEMPLATES.parent / "ggml-vocab-llama-spm.gguf", chat_template=SOURCES[OSS])
    vocabulary, result = prepare(card, "")
    assert b"".join(map(vocabulary.piece, result.budget.endings[0])).decode() == NEXT + FINAL
