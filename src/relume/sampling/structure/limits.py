"""The most that a schema, regex or grammar may ask for. docs/structured-output.md states these."""

CHARACTERS = 2**22
PROPERTIES = 5_000  # of one object: llguidance takes a time that grows with their square
OPTIONAL_PROPERTIES = 2_400
PATTERN_PROPERTIES = 100
PARTS = 100_000  # subschemas and enum values, each counted as often as `allOf`, `anyOf` and `oneOf` repeat it
ITEMS = 100_000  # minItems and maxItems: llguidance writes a rule for each item
UNREACHABLE_COUNT = 2**20  # no answer is so long that a maximum from here on would forbid it

TAG_PARTS = 100_000  # of structural tags, each counted as often as it is used
TAG_LEVELS = 100
TRIGGERS = 100

PARSER_ITEMS = 10_000  # an object's optional properties take four each, and llguidance's default is 2,000
TIMED_LEXER_FUEL = 600_000  # for a timed mask: `([a-z]{1,12} ?){1,200}` needs more than the default of 200,000

QUICK_SECONDS = 0.5  # of CPU time. What compiles more slowly does so one at a time
COMPILE_SECONDS = 5.0
COMPILE_BYTES = 768 * 2**20
STACK_BYTES = 64 * 2**20
WAIT_SECONDS = 10.0  # for the turn of a slow one

PLAIN_CHARACTERS = 2**15
MASK_STACK_BYTES = 16 * 2**20
LONGEST_MASK_SECONDS = 0.5
MASK_SECONDS = 0.025  # of CPU time for each token, on average
SPARE_MASK_SECONDS = 2.0  # how far a request may get behind that
