"""GBNF as a worker follows it, against llama.cpp's own parser and matcher."""

import ctypes
import random
import re
import sys
from functools import lru_cache
from pathlib import Path

import gguf
import llama_cpp
import pytest

from common.model_file.gguf_header import GgufHeader
from common.model_file.vocabulary import Vocabulary
from gateway.output.gbnf import lexemes, to_lark
from gateway.output.grammar import constrain
from gateway.output.syntax import Syntax
from gateway.request import Format
from tests.support.scripted import AtOnce
from worker.sampling.grammar import GrammarError, Grammars

# Tokens 0 to 255 are bytes. llama.cpp judges a part of a character loosely, so it also has a
# token for each wide character. Two of those share their first byte.
WIDE = ["é", "ü", "😀"]
END, OPEN, CLOSE = 256, 257, 258
TEXTS = [*(f"<0x{byte:02X}>" for byte in range(256)), "</s>", "<open>", "<close>", *WIDE]
ASCII = list(range(1, 128))


class Oracle:
    """Follows a grammar with llama.cpp and with a worker's matcher, side by side."""

    def __init__(self, path):
        writer = gguf.GGUFWriter(path, "llama")
        writer.add_tokenizer_model("llama")
        writer.add_token_list(TEXTS)
        kinds = gguf.TokenType
        writer.add_token_types([kinds.BYTE] * 256 + [kinds.CONTROL] * 3 + [kinds.NORMAL] * 3)
        writer.add_eos_token_id(END)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.close()
        self.vocabulary = Vocabulary(GgufHeader.read(path).without_leading_space())
        self._to_lark = lru_cache(1)(lambda gbnf: to_lark(gbnf, self.vocabulary))
        pieces = list(map(self.vocabulary.piece, range(len(TEXTS))))
        self.grammars = Grammars(pieces, [END], lambda text: list(text.encode()), AtOnce())

    def ours(self, gbnf):
        return self.grammars.compile(self._to_lark(gbnf), []).result()

    def allows(self, gbnf, text):
        constraint = self.ours(gbnf)
        for token in text.encode() if isinstance(text, str) else text:
            if not constraint.mask(())[token]:
                return False
            constraint.append(token)
        return bool(constraint.mask(())[END])

    def compare(self, gbnf, rng, walks=4, length=12):
        """Asserts that both allow the same next characters along random texts. Returns the number
        of places compared, which is 0 if llama.cpp refuses the grammar."""
        start = llama_cpp.llama_sampler_init_grammar(self.vocabulary._vocab, gbnf.encode(), b"root")
        if not start:
            return 0
        tokens = [*ASCII, END, *range(CLOSE + 1, len(TEXTS))]
        tokens += [OPEN, CLOSE] if "<open>" in gbnf else []
        # Most steps take a character that the grammar spells, so that a walk leaves open classes.
        weights = {
            token: 30 if TEXTS[token] in gbnf or chr(token) in gbnf else 1 for token in tokens
        }
        places = 0
        for _ in range(walks):
            sampler, constraint, text = llama_cpp.llama_sampler_clone(start), self.ours(gbnf), []
            for _ in range(length):
                theirs = _allowed_by_llama_cpp(sampler, tokens)
                ours = [token for token in tokens if _is_allowed(constraint, token)]
                assert ours == theirs, f"{gbnf}\nafter {b''.join(map(self._spelt, text))}"
                places += 1
                if not (options := [token for token in theirs if token != END]):
                    break
                text += rng.choices(options, [weights[token] for token in options])
                llama_cpp.llama_sampler_accept(sampler, text[-1])
                for token in _as_bytes(text[-1]):
                    constraint.append(token)
            llama_cpp.llama_sampler_free(sampler)
        llama_cpp.llama_sampler_free(start)
        return places

    def _spelt(self, token):
        return self.vocabulary.piece(token, shows_control=True)


def _as_bytes(token):
    return list(TEXTS[token].encode()) if token > CLOSE else [token]


def _is_allowed(constraint, token):
    parts = _as_bytes(token)
    return all(constraint.mask(parts[:at])[part] for at, part in enumerate(parts))


def _allowed_by_llama_cpp(sampler, tokens):
    data = (llama_cpp.llama_token_data * len(tokens))(*((token, 0, 0) for token in tokens))
    candidates = llama_cpp.llama_token_data_array(data, len(tokens), -1, False)
    llama_cpp.llama_sampler_apply(sampler, ctypes.byref(candidates))
    return [each.id for each in data if each.logit == 0]


@pytest.fixture(scope="module")
def oracle(tmp_path_factory):
    return Oracle(tmp_path_factory.mktemp("gbnf") / "vocabulary.gguf")


LEAVES = [
    *('"a"', '"b"', '"ab"', '"aab"', '"ba"', '" "', '"é"', '"ü"', r'"\x61\u00e9"', r'"\U0001F600"'),
    *(r'"\"\\"', r'"\n"', '"/"', '"#|"', '""', "[ab]", "[a-c]", "[é-ü]", "[a-]", r"[+\-]", "[b^]"),
    *(r"[\[\]]", "[a&&b~]", r"[ \t\r\n]", "[^a]", "[^b-é]", ".", "[]"),
]
REPEATS = ["*", "+", "?", "{2}", "{0}", "{1,}", "{0,2}", "{ 1 , 3 }", "+?", "{2}{0,2}", "{1,2001}"]
NAMES = ["root", "start", "A", "a", "1-x"]


def random_grammar(rng, leaves=LEAVES):
    """A grammar whose parts often run into each other. A character comes before each recursive
    reference, since llama.cpp hangs on left recursion that it fails to detect."""
    names, leaves = NAMES[: rng.randint(1, len(NAMES))], rng.sample(leaves, 6)

    def item(later, depth):
        roll = rng.random()
        if roll < 0.15:
            text = f'("{rng.choice("ab(")}" {rng.choice(names)})'
        elif roll < 0.3 and later:
            text = rng.choice(later)
        elif roll < 0.5 and depth:
            text = f"({rng.choice(['', chr(10), ' # note' + chr(10)])}{body(later, depth - 1)})"
        else:
            text = rng.choice(leaves)
        return text + (rng.choice(REPEATS) if rng.random() < 0.35 else "")

    def body(later, depth):
        sizes = [rng.choice([0, 1, 1, 2, 2, 2, 3, 3]) for _ in range(rng.randint(1, 3))]
        sizes[-1] = sizes[-1] or 1
        return " | ".join(" ".join(item(later, depth) for _ in range(size)) for size in sizes)

    rules = [f"{name} ::= {body(names[at + 1 :], 2)}" for at, name in enumerate(names)]
    return rng.choice(["\n", "\r\n", "\n\n# a comment\n  "]).join(rng.sample(rules, len(rules)))


def compare_seeded(oracle, gbnf, rng, **options):
    """Compares a random grammar, unless it is like `root ::= "a" root`, and forces endless text."""
    try:
        return oracle.compare(gbnf, rng, **options)
    except GrammarError as error:
        if "never ends" not in str(error):
            raise
        return 0


def mistyped(rng, gbnf):
    at = rng.randrange(len(gbnf))
    return gbnf[:at] + rng.choice(["", *'"[]^-\\|()*?{},#\n .']) + gbnf[at + rng.randint(0, 1) :]


def test_random_grammars_allow_what_llama_cpp_allows(oracle):
    rngs = map(random.Random, range(100))
    places = [compare_seeded(oracle, random_grammar(rng), rng) for rng in rngs]
    assert sum(map(bool, places)) > 45


def test_random_grammars_with_tokens_allow_what_llama_cpp_allows(oracle):
    leaves, places = [*LEAVES[:8], "[^a]", "<open>", "<close>", "<[257-258]>"], []
    for rng in map(random.Random, range(30)):
        gbnf = f"names ::= <open> <close>\n{random_grammar(rng, leaves)}"
        places.append(compare_seeded(oracle, gbnf, rng, walks=2))
    assert sum(map(bool, places)) > 10


def test_a_mistyped_grammar_is_taken_if_llama_cpp_takes_it_and_never_crashes(oracle):
    taken = refused = 0
    for rng in map(random.Random, range(100)):
        gbnf = mistyped(rng, random_grammar(rng))
        taken += bool(compare_seeded(oracle, gbnf, rng, walks=1))
        try:
            to_lark(gbnf)
        except ValueError:
            refused += 1
    assert min(taken, refused) > 15


def test_llama_cpps_own_grammars_allow_what_they_allow_there(oracle):
    paths = sorted(Path(sys.prefix, "share/llama.cpp/grammars").glob("*.gbnf"))
    assert len(paths) > 5
    for path in paths:
        assert oracle.compare(path.read_text(), random.Random(0), length=40), path.name


@pytest.mark.parametrize(
    "gbnf",
    [
        'root ::= <open> [ab]* <close> "a"?',
        'root ::= <open> !<close>* <close> "a"',
        'root ::= <open> (<[97,99-101]> | <[258]> "b")+ "x"',
        "root ::= <open> !<[0-96,121-999]>{2} <[65]>",
        'root ::= !<open>* <close> <open> "a"',
        'root ::= x\nx ::= <open> x <close> | "a"*',
    ],
)
def test_tokens_are_matched_as_llama_cpp_matches_them(oracle, gbnf):
    assert oracle.compare(gbnf, random.Random(0), walks=8)


@pytest.mark.parametrize(
    ("gbnf", "allowed", "refused"),
    [
        ('root ::= [a-z]+ "s" root?', "catsdogs", "cat"),
        ('root ::= "(" root ")" | "é"* "ü"', "(éü)", "(é)"),  # they share their first byte
        ('root ::= "a"{0,2001}', "a" * 2005, "b"),
        ("root ::= " + '("a" ' * 256 + "root" + ' "b")?' * 256, "aabb", "aab"),
        # llama.cpp refuses these.
        ('root ::= root "+" my_näme\n  | my_näme\nmy_näme ::= ("x"?)*', "x++xx", "y"),
        ('root ::= "a" </s>', [*b"a"], [*b"aa"]),
    ],
    ids=range(6),
)
def test_a_grammar_allows_one_text_and_refuses_another(oracle, gbnf, allowed, refused):
    assert oracle.allows(gbnf, allowed)
    assert not oracle.allows(gbnf, refused)


@pytest.mark.parametrize(
    ("gbnf", "cause"),
    [
        ('start ::= "a"', "no rule named root"),
        ("root ::= other", "no rule named other"),
        ('root ::= "a"\nb ::= "\\d"', "a known escape at line 2, column 8"),
        ('root ::= "a', 'expected `"`'),
        ('root ::= "a"{3,2}', "an upper bound of at least 3"),
        ("root ::= <two tokens>", "<two tokens> is not one token"),
        ("root ::= <[9-1]>", "is reversed"),
        ("root ::= " + "(" * 5000, "nested too deeply"),
        (
            "\n".join(["root ::= r0", *(f'r{n} ::= "a" r{n + 1} | "b"' for n in range(750))])
            + "\nr750 ::= root",
            "nested too deeply",
        ),
    ],
    ids=range(9),
)
def test_a_bad_grammar_is_refused_with_its_cause(oracle, gbnf, cause):
    with pytest.raises(ValueError, match=cause):
        to_lark(gbnf, oracle.vocabulary)


def test_open_text_in_a_recursive_grammar_stays_within_one_lexeme():
    """One character a lexeme would be as right, and make each mask some 30 times as costly."""
    lark = to_lark(Path(sys.prefix, "share/llama.cpp/grammars/json.gbnf").read_text())
    (open_class,) = re.findall(r"(?m)^(T\d+): .*10ffff", lark)
    users = re.findall(rf"(?m)^(\w+): .*\b{open_class}\b", lark)
    (repeat,) = (name for user in users for name in re.findall(rf"(?m)^(\w+): .?{user}\*", lark))
    assert repeat.startswith("T")


def test_a_dead_end_is_named(oracle):
    with pytest.raises(GrammarError, match="none of the model's tokens"):
        oracle.allows("root ::= <[99999]>", "a")


def test_a_request_may_name_the_models_tokens(oracle):
    format = Format("grammar", gbnf='root ::= start <open> [+\\-]\nstart ::= ("a"+)?')
    grammar, _ = constrain(Syntax(), None, None, format, oracle.vocabulary)
    constraint = oracle.grammars.compile(grammar, [*b"aa", OPEN]).result()
    assert list(constraint.mask(()).nonzero()[0]) == [*b"+-"]


def test_a_grammar_that_is_too_large_to_analyse_is_still_followed(oracle, monkeypatch):
    monkeypatch.setattr(lexemes, "_MOST_STEPS", 0)
    assert oracle.compare('root ::= [a-z]+ | "(" root ("," root)* ")"', random.Random(0))
