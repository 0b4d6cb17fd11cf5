"""OpenAI's lists, which a client reads a page at a time."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct


class ListQuery(Struct):
    after: str | None = None  # the last id of the previous page
    limit: Annotated[int, Meta(ge=1, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"


def list_page(data: list[dict[str, Any]], *, has_more: bool) -> dict[str, Any]:
    first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
    return {"object": "list", "data": data, "first_id": first, "last_id": last, "has_more": has_more}
