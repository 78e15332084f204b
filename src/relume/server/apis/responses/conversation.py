"""A request's items, together with the stored ones that it refers to."""

from typing import NamedTuple

from relume.server import limits
from relume.server.apis.responses.items import Item, ItemReference, Items, MessageItem
from relume.server.apis.responses.schemas import ResponseRequest
from relume.server.apis.responses.store import ResponseStore
from relume.server.bodies import Body
from relume.server.errors import ApiError
from relume.server.json_size import checked_size
from relume.server.preparation import Preparation


class Conversation(NamedTuple):
    items: list[tuple[str, Item]]  # each with its place in the request; none is a reference
    new: tuple[bytes, ...]  # those of `input`, if they are to be stored


class _Recalled(Body):
    items: Items


def gather(body: ResponseRequest, store: ResponseStore, preparation: Preparation) -> Conversation:
    given: list[Item] = [MessageItem(role="user", content=body.input)] if isinstance(body.input, str) else body.input
    earlier = [] if body.previous_response_id is None else store.conversation(body.previous_response_id)
    if (count := len(earlier) + len(given)) > limits.MESSAGES:
        message = f"the conversation has {count} items, but the limit is {limits.MESSAGES}; begin a new one"
        raise ApiError(message, param="input", code="context_length_exceeded")
    referred = {
        index: store.item(item.id, f"input[{index}].id")
        for index, item in enumerate(given)
        if isinstance(item, ItemReference)
    }
    recalled = iter(_parse([*earlier, *referred.values()], preparation))
    items = [("previous_response_id", next(recalled)) for _ in earlier]
    items += [(f"input[{index}]", next(recalled) if index in referred else item) for index, item in enumerate(given)]
    if not body.store:
        return Conversation(items, ())
    new = tuple(referred.get(index) or _as_json(item) for index, item in enumerate(given))
    preparation.expect("items to store", sum(map(len, new)))
    return Conversation(items, new)


def _parse(stored: list[bytes], preparation: Preparation) -> list[Item]:
    """Under the limits of a body, since a short request can name much."""
    if (length := sum(map(len, stored))) > limits.BODY_BYTES:
        message = f"the stored items take over {limits.BODY_BYTES // 2**20} MiB, which is the limit; refer to fewer"
        raise ApiError(message, 413, param="input")
    preparation.expect("stored items", 3 * length, 1e-8 * length)
    size = checked_size(data := b'{"items":[%b]}' % b",".join(stored), _Recalled.most_values)
    preparation.expect("stored items", length + size.memory, size.seconds)
    return _Recalled.read(data).items


def _as_json(item: Item) -> bytes:
    return item.model_dump_json(by_alias=True).encode()
