"""The size limits of one HTTP request. docs/api.md lists them."""

MIB = 2**20

HEADER_BYTES = 32 * 1024  # of a connection's first request
STRANGERS = 512  # connections that have not yet sent a request with a key
OPERATOR_BODY_BYTES = 16 * 1024  # a registration or a change of role
BODY_BYTES = 16 * MIB
NESTING = 64
# A JSON parser holds the GIL until it is done, and its time depends on these counts more than on bytes.
BODY_COMMAS = 2_000_000
BODY_COLONS = 250_000
BODY_BRACKETS = 200_000

CHOICES = 128  # `n`
SEQUENCES = 2048  # prompts times `n`, or inputs to embed
PROMPT_TOKENS = 4_000_000  # of all those sequences together
MESSAGES = 16_384
STOP_STRINGS = 64
STOP_LENGTH = 1024
STOP_TOKENS = 1024
BIASED_TOKENS = 16_384
ALLOWED_TOKENS = 500_000
BAD_WORDS = 1024
BAD_WORD_LENGTH = 256  # characters
BAD_WORD_TOKENS = 32
TOP_LOGPROBS = 20
SCORES = 3_000_000  # log-probabilities that the router holds for one request; each takes about 170 bytes
TEMPLATE_SECONDS = 5
TEMPLATE_LENGTH = 64 * MIB  # characters
SALT_LENGTH = 1024
TOOLS = 512
GRAMMAR_BYTES = 2 * MIB
OPTIONAL_PROPERTIES = 1000  # of one object in a schema
GRAMMAR_SECONDS = 5
GRAMMAR_MEMORY = 1024 * MIB
TOKENIZE_TOKENS = 1_000_000  # for /tokenize and /detokenize, which may exceed the context

IMAGES = 10  # `n`
PREVIEWS = 3
IMAGE_PROMPT_LENGTH = 32_000
UPLOAD_BYTES = 64 * MIB
FORM_PARTS = 64

PICTURES = 100  # in a prompt. Their files may have `UPLOAD_BYTES` together.
PICTURE_PIXELS = 512_000_000  # of them all
PICTURE_RATIO = 500  # of the long side to the short one, which a processor may scale up to hundreds of pixels
SENT_PICTURE_BYTES = 256 * MIB  # of their files times `n`, since each choice takes them to its rank
URL_LENGTH = 16_384  # of a remote one
FETCHED_BYTES = 20 * MIB  # of one at a URL
FETCH_SECONDS = 10
REDIRECTS = 5
