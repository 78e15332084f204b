"""GBNF means what it does in llama.cpp."""

import itertools
import random
import re

import pytest
from llguidance import LLMatcher, LLTokenizer

from relume.sampling.structure.source import translate

BYTES = LLTokenizer("byte")


def matcher_of(grammar):
    matcher = LLMatcher(BYTES, translate("grammar", grammar).text, log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher


def accepts(matcher, text):
    matcher, tokens = matcher.deep_copy(), list(text.encode())
    return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


@pytest.mark.parametrize(
    ("grammar", "valid", "invalid"),
    [
        ('root ::= word "s"\nword ::= [a-z]+', "cats", "cat"),
        ('root ::= line "."\nline ::= [^\\n]+', "Hi. You.", "Hi\n."),
        ('root ::= ("a" | "ab") "bc"', "abc", "ac"),
        ("root ::= . [^] .", "a\n\n", "a\n"),
        (r'root ::= "\u00e9\xe9\U0001F600\x7f\"\\\t" "	#"', 'éé😀\x7f"\\\t\t#', "é"),
        (r"root ::= [\u00e0-\u00ff]", "é", "e"),
        (r"root ::= [a&&b] [+--] [a\-z] [/\][^-]+", "&,-/][^-", "&,b/"),
        ('root ::= start 1x aB a-b\nstart ::= "s"\n1x ::= "1"\naB ::= "B"\na-b ::= "-"', "s1B-", "s1-B"),
        ('# a "comment"\r\nroot ::= "a" # | "c"\r\n  | "b"', "b", "c"),
        ('root ::= "a"{0} "b"{ 2 , } ( | "c") "d"+?', "bbb", "abb"),
        ('root ::= "(" root* ")" | number\nnumber ::= [0-9]+ ";"', "((1;)23;())", "((1;)"),
        ("root ::= " + "(" * 40 + '"a"+' + ")" * 40 + "?", "", "b"),
        ('root ::= "<b>" | "%json {}"', "%json {}", "{}"),
    ],
)
def test_a_grammar_takes_its_texts_and_no_others(grammar, valid, invalid):
    matcher = matcher_of(grammar)
    assert accepts(matcher, valid) and not accepts(matcher, invalid)


def random_rule(rng, rules, depth):
    """Its name, and the same as a regex."""
    if depth:
        (a, regex_a), (b, regex_b) = (random_rule(rng, rules, depth - 1) for _ in range(2))
        form = rng.choice(["A B", "A B", "A | B", "A* B", "A+ B?", "A{1,2} | B"])
        body = form.replace("A", a).replace("B", b)
        regex = form.replace(" ", "").replace("A", f"({regex_a})").replace("B", f"({regex_b})")
    else:
        body = rng.choice(['"a"', '"b"', '"ab"', '""', "[ab]", "[^a]"])
        regex = body.strip('"')
    rules.append(f"rule{len(rules)} ::= {body}")
    return f"rule{len(rules) - 1}", regex


def test_a_grammar_without_recursion_agrees_with_its_regex():
    texts = ["".join(letters) for length in range(5) for letters in itertools.product("ab", repeat=length)]
    for seed in range(40):
        name, regex = random_rule(random.Random(seed), rules := [], depth=2)
        matcher = matcher_of("\n".join([f"root ::= {name}", *rules]))
        assert [text for text in texts if accepts(matcher, text)] == list(filter(re.compile(regex).fullmatch, texts))


@pytest.mark.parametrize(
    ("grammar", "message"),
    [
        ('root ::= "a"\n  missing', "line 2, at 'missing': no rule has this name"),
        ('root = "a"', "must begin with a name and ::="),
        ('other ::= "a"', "no rule `root`"),
        ('root ::= ("a"', "is not closed"),
        ('root ::= "a")', "closes nothing"),
        ('root ::= "a', "is not GBNF"),
        ("root ::= *", "nothing to repeat"),
        (r"root ::= [\d]", r"the escape \d is unknown"),
        (r'root ::= "\u12"', r"the escape \u is unknown or incomplete"),
    ],
)
def test_a_fault_is_named(grammar, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        translate("grammar", grammar)
