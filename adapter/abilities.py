"""What a rank can do that an older one can't. An older rank would ignore such a field of its work, so never gets it."""

from enum import StrEnum


class Ability(StrEnum):
    """Each is named as the field or route by which clients ask for it."""

    ALLOWED_TOKEN_IDS = "allowed_token_ids"
    BAD_WORDS = "bad_words"
    GRAMMAR_PREFIX = "continue_final_message"
    LORA = "lora"
    PICTURES = "image_url"  # the rank must have the `processor` too
    THINKING_TOKEN_BUDGET = "thinking_token_budget"
    RESET_PREFIX_CACHE = "reset_prefix_cache"
    VIDEOS = "videos"
