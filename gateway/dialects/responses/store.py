"""Stored responses, which later requests continue or refer to.

A response's output is its request's own events, kept for longer. Its input is stored as:

    paceline:conversation:ID   {"format": 1, "messages": [...], "echo": {...}}

Format 2 is for a conversation with images. A message then lists its own under "images".
"""

from typing import Any

import msgspec

from common.errors import RequestError
from common.protocol.messages import encode
from gateway.attachments import Attachment, with_notes
from gateway.auth.keys import Caller
from gateway.dialects.fields import Json, convert, invalid
from gateway.dialects.parts import IMAGES, split_images
from gateway.dialects.responses import replies
from gateway.dialects.responses.items import Item, messages_of
from gateway.dialects.responses.requests import ResponsesBody
from gateway.generation.service import Service
from gateway.request import REQUEST_ID, TemplateMessage, request_not_found
from gateway.web.body import MAX_BODY_BYTES

FORMAT, FORMAT_WITH_IMAGES = 1, 2
_MAX_REFERRED = 512  # responses, by one request


class _Conversation(msgspec.Struct, frozen=True):
    format: int
    messages: list[TemplateMessage]
    echo: dict[str, Any]


def pack_conversation(messages: list[TemplateMessage], echo: Json) -> bytes:
    has_images = any(IMAGES in message for message in messages)
    return encode(_Conversation(FORMAT_WITH_IMAGES if has_images else FORMAT, messages, echo))


def _with_earlier_images(stored: TemplateMessage) -> TemplateMessage:
    images = [Attachment(**each | {"is_newest": False}) for each in stored.get(IMAGES, ())]
    return stored | {IMAGES: images} if images else stored


class Store:
    def __init__(self, service: Service, caller: Caller) -> None:
        self.seconds = service.config.limits.storing
        self._records, self._caller = service.records, caller
        self._images = service.images

    async def cancel(self, response_id: str) -> None:
        if (await self._records.view(response_id, self._caller)).form != "response":
            raise request_not_found()
        await self._records.cancel(response_id, self._caller)

    async def remove(self, response_id: str) -> None:
        if (await self.response(response_id, {}))["status"] == "in_progress":
            raise invalid("id", "names a response that has not ended: cancel it first")
        await self._records.delete(response_id, self._caller)

    async def echo(self, response_id: str) -> Json:
        conversation = await self._conversation(response_id)
        return conversation.echo if conversation else {}

    async def response(self, response_id: str, echo: Json, *, waits: bool = False) -> Json:
        """Returns a response as it stands, or once it has ended if the caller `waits`."""
        if not REQUEST_ID.fullmatch(response_id):
            raise request_not_found()
        async with self._records.follow(response_id, self._caller, is_resume=False) as reply:
            if reply.view.form != "response":
                raise request_not_found()
            reply.echo = echo
            if not (reply.is_complete or waits):
                return replies.response_so_far(reply)
            try:
                return await replies.whole_reply(reply)
            except RequestError as error:
                if reply.failed_choice:
                    return replies.failed(reply, error)
                raise

    async def messages(self, given: ResponsesBody) -> list[TemplateMessage]:
        """The request's conversation, with all that it refers to filled in."""
        earlier: list[TemplateMessage] = []
        if previous := given.previous_response_id:
            if not (conversation := await self._conversation(previous)):
                raise self._gone("previous_response_id")
            output = await self._output(previous, "previous_response_id")
            earlier = list(map(_with_earlier_images, conversation.messages))
            earlier += messages_of(list(output.values()))
        items, outputs = [], dict[str, dict[str | None, Item]]()
        referred_bytes = 0
        for index, item in enumerate(given.items):
            if item.kind == "item_reference":
                path, response_id = f"input[{index}].id", (item.id or "").split("_", 2)[-1]
                if len(outputs) >= _MAX_REFERRED:
                    raise invalid("input", f"may refer to {_MAX_REFERRED} responses")
                if response_id not in outputs:
                    outputs[response_id] = await self._output(response_id, path)
                if item.id not in outputs[response_id]:
                    raise self._gone(path)
                item = outputs[response_id][item.id]
                # A short reference may name a long item, and may be repeated.
                if (referred_bytes := referred_bytes + len(encode(item))) > MAX_BODY_BYTES:
                    raise invalid("input", f"may refer to {MAX_BODY_BYTES >> 20} MiB of items")
            items.append(item)
        return earlier + messages_of(items)

    async def shrunk(self, messages: list[TemplateMessage]) -> list[TemplateMessage]:
        """Scales a conversation's photos down, since each turn stores them all again."""
        kept, reasons = await self._images.shrunk(split_images(messages)[1], self._caller)

        def with_kept(message: TemplateMessage) -> TemplateMessage:
            images = [kept[each.marker] for each in message[IMAGES] if each.marker in kept]
            rest = {k: v for k, v in with_notes(message, reasons).items() if k != IMAGES}
            return rest | {IMAGES: images} if images else rest

        return [with_kept(each) if IMAGES in each else each for each in messages]

    async def _output(self, response_id: str, param: str) -> dict[str | None, Item]:
        try:
            response = await self.response(response_id, {})
        except RequestError as error:
            raise self._gone(param) if error.status == 404 else error from None
        if response["status"] == "in_progress":
            raise invalid(param, "names a response that has not ended")
        output = msgspec.json.decode(encode(response["output"]))  # it may embed raw JSON
        return {item.id: item for item in convert(output, list[Item])}

    async def _conversation(self, response_id: str) -> _Conversation | None:
        data = await self._records.stored_input(response_id, self._caller)
        return msgspec.json.decode(data, type=_Conversation) if data else None

    def _gone(self, param: str) -> RequestError:
        problem = (
            f"names nothing that is stored. Responses are kept for {self.seconds:g} s "
            "(--store-seconds); with `store: false`, send the whole conversation each time"
        )
        return invalid(param, problem, "previous_response_not_found")
