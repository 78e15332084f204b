import pytest
from transformers.utils.chat_template_utils import _compile_jinja_template

from relume.text.chat_template import render_chat
from relume.text.sandbox import meter
from relume.text.sandbox.environment import MeteredEnvironment
from relume.types.abandonment import run_unless_abandoned
from relume.types.errors import InputError, ModelError, RelumeError
from tests.support.vocabularies import outside_data

CHAT = {"messages": [{"role": "user", "content": "Hello there"}, {"role": "assistant", "content": "a,b"}]}
TEXT = "{% set s = 'a' * 10000 %}"
# A list of 2**60 items, if it is ever written out.
SHARED = "{% set n = namespace(x=(1,), y=(1,)) %}"
SHARED += "{% for _ in range(60) %}{% set n.x = (n.x, n.x) %}{% set n.y = (n.y, n.y) %}{% endfor %}"


@pytest.fixture
def small_limits(monkeypatch):
    monkeypatch.setattr(meter, "BASE_STEPS", 200_000)
    monkeypatch.setattr(meter, "BASE_SIZE", 100_000)


def repeated(statement, start="'ab'", times=100):
    loop = f"{{% for i in range({times}) %}}{{% set n.x = {statement} %}}{{% endfor %}}"
    return f"{{% set n = namespace(x={start}) %}}{loop}"


TOO_LONG = [
    "'a' * 10**12",
    "10**12 * [1]",
    "'a' | center(10**12)",
    "'a\nb' | indent(10**12)",
    "('\n' * 1000) | indent(s)",
    "s | replace('a', s)",
    "s | replace('', s)",
    "[1] | batch(10**12, 0) | list",
    "[1] | slice(10**12) | list",
    "[1] | tojson(indent=10**12)",
    "range(1000) | list | tojson(separators=(s, s))",
    "range(1000) | join(s)",
    "s.join(s)",
    "([s] * 1000) | string",
    "[s] * 1000",
    "'%999999999999s' % 'a'",
    "'%.999999999f' % 1",
    "'%*s' % (10**12, 'a')",
    "('%(a)s' * 1000) % {'a': s}",
    "'%999999999999s' | format('a')",
    "'%999999999999s' is odd",
    "'{:999999999999}'.format('a')",
    "'{:{}{}}'.format('a', 999999, 999999)",
    "('{0}' * 1000).format(s)",
    "('{a}' * 1000).format_map({'a': s})",
    "('{:999999999999}' | attr('format'))('a')",
    "'a'.ljust(10**12)",
    "('a' | safe).zfill(10**12)",
    "'\t'.expandtabs(10**9)",
    "s.replace('a', s)",
    "s.translate({97: s})",
    "['a'] | map('center', 10**12) | list",
    "1 | round(10**12, 'ceil')",
    "'a b c' | wordwrap(1, wrapstring=s) | wordwrap(1, wrapstring=s)",
]
RUNAWAYS = {
    "bits": [
        "{{ 9**(9**9) }}",
        "{{ 9**9**9**9**9**9**9**9**9**9**9 }}",  # Jinja takes powers from the left
        "{% if false %}{{ 9**(9**9) }}{% endif %}{% set x = 2**(2**40) %}",
        repeated("n.x * n.x", start=3),
        "{{ ('f' * 10000) | int(base=16) }}",
    ],
    "characters": [
        *(f"{TEXT}{{{{ {expression} }}}}" for expression in TOO_LONG[:-1]),
        *map(repeated, ["n.x ~ n.x", "n.x + n.x", "[n.x, n.x] | join", "'%s%s' % (n.x, n.x)", "n.x | tojson"]),
        repeated("n.x + n.x", start="[1]"),
        "{% set n = namespace(x='a') %}{% for _ in range(99) %}{% set n.x %}{{ n.x }}{{ n.x }}{% endset %}{% endfor %}",
        "{% macro f(s) %}{{ f(s ~ s) }}{% endmacro %}{{ f('a') }}",
        TEXT + "{% for _ in range(1000) %}{{ s }}{% endfor %}",
        "{% filter center(10**12) %}a{% endfilter %}",
    ],
    "at once": [
        TEXT + repeated("[n.x, s ~ i]"),
        TEXT + repeated("[n.x, s[i:]]"),
        TEXT + repeated("[n.x, (s ~ ',').split(',')[0]]"),
    ],
    "steps": [
        "{% set r = range(99999) %}{% for _ in r %}{% for _ in r %}{% endfor %}{% endfor %}",
        "{% for _ in range(999) %}{% for _ in range(999) if false %}{% endfor %}{% endfor %}",
        "{% for _ in range(999) %}{% for _ in range(999) if false %}{% break %}{% endfor %}{% endfor %}",
        "{% for _ in range(999) %}{{ range(999) | select('none') | first }}{% endfor %}",
        "{% macro f(n) %}{{ n and f(n - 1) ~ f(n - 1) and '' }}{% endmacro %}{{ f(60) }}",
        "{% for _ in 'ab' recursive %}{% if loop.depth < 60 %}{{ loop('ab') }}{% endif %}{% endfor %}",
        TEXT + "{% for _ in range(999) %}{{ 'b' in s }}{% endfor %}",
        TEXT + "{{ s.strip(s) }}",
        "{{ ([[1]] * 1000) | sum(start=[]) }}",
        "{{ range(0, 1000 * (2**61 - 1), 2**61 - 1) | unique | list }}",  # all with one hash
    ],
    "steps|characters": [
        SHARED + f"{{{{ {use} }}}}"
        for use in ["n", "n.x == n.y", "n.x in [n.y]", "{n.x: 1}", "{}[n.x]", "{}.get(n.x)", "n.x | tojson", "'' ~ n.x"]
    ]
    + [SHARED + "{{ 'a' | reject(n.x) }}", f"{TEXT}{{{{ {TOO_LONG[-1]} }}}}"],
    "deep": [repeated("(n.x,)", times=1000) + "{{ {n.x: 1} }}", repeated("n", times=1) + "{{ n }}"],
}


@pytest.mark.usefixtures("small_limits")
@pytest.mark.parametrize(("limit", "template"), [(limit, each) for limit in RUNAWAYS for each in RUNAWAYS[limit]])
def test_a_runaway_is_stopped(limit, template):
    with pytest.raises(InputError, match=f"template was stopped.*({limit})"):
        render_chat(template, CHAT, {})


@pytest.mark.parametrize(
    ("template", "error", "message"),
    [
        ("a" * 2**20, ModelError, "too large: it has 1,048,576 characters"),
        ("{{a}}" * 30_000, ModelError, "too large: it has over 16,384 names"),
        ("".join(f"{{{{ v{number} }}}}" for number in range(1025)), ModelError, "over 1,024 variables"),
        ("{% macro f() %}" * 40 + "{% endmacro %}" * 40, ModelError, "nested more than 32 deep"),
        ("{{" + "(" * 5000 + "}}", ModelError, "not valid Jinja"),
        ("{{ a" + "|e" * 5000 + "}}", ModelError, "nested too deeply"),
        ("{{ 0x" + "f" * 5000 + " }}", ModelError, "4,096 bits"),
        ("{{ " + "9" * 5000 + " }}", ModelError, "not valid Jinja"),
        ("{% autoescape 9**9**9 %}{% endautoescape %}", ModelError, "autoescape"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", InputError, "recursion"),
        ("{{ dict.get({}, 1) }}", InputError, "unsafe"),
        ("{{ dict[1]() }}", InputError, "has no element"),
        ("{{ lipsum(10**9) }}", InputError, "undefined"),
        ("{{ (1).to_bytes(10**12) }}", InputError, "unsafe"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_cannot_be_metered_is_refused(template, error, message):
    with pytest.raises(error, match=message):
        render_chat(template, CHAT, {})


@pytest.mark.parametrize(
    "template",
    [
        "{{ 2**10 - 7 // 2 + 7 % 4 * 1.5 / 2 }} {{ 'ab' * 2 ~ [1] * 2 ~ none ~ missing }} {{ 1 < 2 < 3 }}",
        "{{ '%5s|%.2f' % ('a', 1) }} {{ '{0:>{1}}{k!r}'.format('a', 3, k='b') }} {{ '%(a)s' | format(a=1) }}",
        "{{ messages | map(attribute='role') | map('upper') | join(', ') }} {{ messages | selectattr('x') and 1 }}",
        "{{ messages | sort(attribute='role') | tojson(indent=2) }} {{ messages[0] | dictsort }} {{ messages[::-1] }}",
        "{{ 'a\nb' | indent(2, true) | center(9) | replace(' ', '.', 2) | title }} {{ 'a b c' | wordwrap(2) }}",
        "{{ range(5) | batch(2, 0) | list }} {{ [3, 1, 3] | unique | sum }} {{ [1, 2] | max }} {{ 2.55 | round(1) }}",
        "{{ '<' | safe + '<' }} {{ '<' | safe ~ '<' }} {{ '-'.join(messages[1].content.split(',') | reverse) }}",
        "{{ 'a' in 'cat' }} {{ 'x' not in messages[0] }} {{ 1 in missing }} {{ 2 in [1, 2] | select }} {{ 3 is odd }}",
        "{% for k, v in messages[0].items() if v %}{{ loop.cycle(k, v) }}{{ loop.length }}{% else %}-{% endfor %}",
        "{% for x in [[1, [2]], 3] recursive %}{{ loop(x) if x is iterable else x }}{{ loop.changed(1) }}{% endfor %}",
        "{% macro f(a) %}{{ caller(a) }}{{ varargs }}{% endmacro %}{% call(b) f(1, 2) %}{{ b }}{% endcall %}",
        "{% set a, b = 1, 2 %}{% set j = joiner() %}{% set c | upper %}{{ j() }}x{{ j() }}{% endset %}{{ c * b }}",
        "{% set n = namespace({'a': 1}, b=dict(c=2)) %}{{ n.a }}{{ n.b.c }}{{ n.z }}{{ {'items': 1}.items() | list }}",
    ],
)
def test_the_meter_changes_no_result(template):
    assert render_chat(template, CHAT, {}) == _compile_jinja_template(template).render(CHAT)


@pytest.mark.usefixtures("small_limits")
def test_what_a_template_has_dropped_is_not_counted():
    template = repeated("n.x ~ 'a' * 500", start="''") + "{{ n.x }}"  # makes 2.5 million characters on the way
    assert render_chat(template, CHAT, {}) == "a" * 50_000


@pytest.mark.usefixtures("small_limits")
def test_a_search_through_all_later_messages_is_allowed():
    """As gpt-oss's template makes for each tool call."""
    template = (
        "{% for _ in messages %}{% set later = namespace(found=false) %}{% for each in messages[loop.index:] %}"
        "{% if each.role == 'assistant' and 'tool_calls' not in each %}{% set later.found = true %}{% endif %}"
        "{% endfor %}{{ later.found | int }}{% endfor %}"
    )
    assert render_chat(template, {"messages": [{"role": "assistant"}] * 500}, {}) == "1" * 499 + "0"


@pytest.mark.usefixtures("small_limits")
def test_a_template_may_copy_its_whole_text_for_each_message():
    template = repeated("n.x ~ messages[i].content", start="''", times=3000) + "{{ n.x }}"
    assert render_chat(template, {"messages": [{"role": "user", "content": "a" * 500}] * 3000}, {}) == "a" * 1_500_000


def test_a_long_search_stops_once_its_request_has_ended():
    chat, answers = {"messages": [{"role": "user"}] * 100}, iter([False, False, True])
    template = "{% for _ in messages %}.{% for each in messages %}{% if each.x %}{% endif %}{% endfor %}{% endfor %}"
    with pytest.raises(RelumeError, match=r"^the request has ended"):
        run_unless_abandoned(lambda: render_chat(template, chat, {}), lambda: next(answers))


SEARCHES = {
    "until found": "{% if not n.done %}{% if i == 3 %}{% set n.done = true %}{% endif %}{{ i }}{% endif %}",
    "unless stopped": "{% if n.done %}{% elif i == 3 %}{% set n.done = true %}{% else %}{{ i }}{% endif %}",
}


@pytest.mark.parametrize("search", SEARCHES)
def test_a_search_ends_once_its_flag_says_so(search, monkeypatch):
    """Gemma 4's template has both kinds, and runs them for each message."""
    looks, look = [], MeteredEnvironment.getattr
    monkeypatch.setattr(MeteredEnvironment, "getattr", lambda *args: looks.append(args) or look(*args))
    template = "{% set n = namespace(done=false) %}{% for i in range(999) %}" + SEARCHES[search] + "{% endfor %}"
    assert render_chat(template, CHAT, {}) == _compile_jinja_template(template).render(CHAT)
    assert len(looks) == 5


@pytest.mark.parametrize(
    "loop",
    [
        "{% for n in [{'done': 1}, {'done': 0}] %}{% if not n.done %}a{% endif %}{% endfor %}",
        "{% for i in [1, 2] %}{% if not loop.first %}a{% endif %}{% endfor %}",
        "{% for i in [1, 2] %}{% if not n.done %}a{% else %}b{% endif %}{% endfor %}",
        "{% for i in [1, 2] %}{% if not n.done %}a{% elif i == 2 %}b{% endif %}{% endfor %}",
        "{% for i in [1, 2] %}{% if n.done %}a{% endif %}{% endfor %}",
        "{% for i in [1, 2] %}{% if n.done %}{% endif %}{{ i }}{% endfor %}",
        "{% for i in [1, 2] %}{% if n.done %}{% endif %}{% else %}a{% endfor %}",
        "{% macro f(i) %}{% set n.done = i == 1 %}a{% endmacro %}"
        "{% for i in [1, 2] if f(i) %}{% if not n.done %}a{% endif %}{% endfor %}",
    ],
)
def test_a_loop_that_only_resembles_a_search_runs_to_its_end(loop):
    template = "{% set n = namespace(done=true) %}." + loop
    assert render_chat(template, CHAT, {}) == _compile_jinja_template(template).render(CHAT)


def test_the_limits_grow_with_the_chat(monkeypatch):
    """With no base allowance, what holds for these messages holds for any number of them."""
    monkeypatch.setattr(meter, "BASE_STEPS", 0)
    monkeypatch.setattr(meter, "BASE_SIZE", 0)
    messages = [{"role": ("user", "assistant")[number % 2], "content": "Hi."} for number in range(301)]
    paths = sorted(outside_data("templates").glob("*.jinja"))
    assert paths
    for path in paths:
        template, tokens = path.read_text(encoding="utf-8"), {"bos_token": "<s>", "eos_token": "</s>"}
        expected = _compile_jinja_template(template).render(messages=messages, **tokens)
        assert render_chat(template, {"messages": messages}, tokens) == expected, path.name
