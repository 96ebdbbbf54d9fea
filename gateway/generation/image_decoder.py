"""Decodes a prompt's images in child processes, and caches them, since a chat resends them."""

import base64
import hashlib
import math
from asyncio import Semaphore
from collections import OrderedDict, defaultdict
from collections.abc import Sequence

import anyio
from msgspec.structs import replace

from common.errors import RequestError
from common.protocol.card import VISION, ModelCard
from common.protocol.images import Image
from gateway.attachments import Attachment, Reasons, with_notes
from gateway.auth.keys import Caller
from gateway.config import ImageLimits
from gateway.prompt.pool import CHILDREN, EncoderPool
from gateway.prompt.tasks import DecodeImage
from gateway.request import ChatPrompt, Prompt, RawPrompt, images_of

_TIME_LIMIT_SECONDS = 20.0
_TEXT_ONLY = "this model reads only text"
# Of one prompt's images, once they are scaled. Redis does nothing else while it copies them.
_PROMPT_BYTES = 24 * 2**20
_CACHE_BYTES = 128 * 2**20
_ENTRY_BYTES = 1024
# Leaving out a chat's oldest image spoils its cached prompt, so a quarter of them go at once.
_DROPPED_SHARE = 0.25


class ImageDecoder:
    def __init__(self, limits: ImageLimits) -> None:
        self._limits = limits
        # Children of its own, which start with the first image. No prompt waits behind a photo.
        self._children = EncoderPool(_TIME_LIMIT_SECONDS)
        self._permits = defaultdict[str | None, Semaphore](lambda: Semaphore(CHILDREN))
        # By API key and the hash of a source, least recently used first.
        self._cache = OrderedDict[tuple[str | None, bytes], Image | str]()
        self._cached_bytes = 0

    def check_count(self, prompts: Sequence[Prompt]) -> None:
        """Refuses a request that brings too many new images."""
        newest = [image for each in prompts for image in images_of(each) if image.is_newest]
        if len(newest) > (most := self._limits.count):
            raise newest[most].refusal(f"is one more than the {most} allowed (--max-images)")

    async def take_out(
        self, prompt: Prompt, card: ModelCard, caller: Caller
    ) -> tuple[Prompt, dict[str, Image]]:
        """Returns the prompt without its images' data, and the images by marker."""
        if not isinstance(prompt, ChatPrompt | RawPrompt) or not prompt.images:
            return prompt, {}
        if VISION in card.abilities:
            self.check_count([prompt])
            images, reasons = await self._decode_all(prompt.images, caller)
        elif newest := next((each for each in prompt.images if each.is_newest), None):
            raise newest.refusal(f"is an image, and {card.name} reads only text", "unsupported")
        else:
            images, reasons = {}, {each.marker: _TEXT_ONLY for each in prompt.images}
        kept = [replace(each, source="") for each in prompt.images if each.marker in images]
        if isinstance(prompt, ChatPrompt):
            prompt = replace(prompt, messages=[with_notes(m, reasons) for m in prompt.messages])
        return replace(prompt, images=kept), images

    async def shrunk(
        self, attachments: list[Attachment], caller: Caller
    ) -> tuple[dict[str, Attachment], Reasons]:
        """Returns the attachments to store, by marker and with the data that a worker would get,
        and why each of the others is left out."""
        self.check_count([ChatPrompt([], images=attachments)])
        images, reasons = await self._decode_all(attachments, caller)
        kept = {}
        for each in attachments:
            if image := images.get(each.marker):
                kept[each.marker] = replace(each, source=base64.b64encode(image.data).decode())
                self._remember(await _key(kept[each.marker], caller), image)
        return kept, reasons

    async def _decode_all(
        self, attachments: list[Attachment], caller: Caller
    ) -> tuple[dict[str, Image], Reasons]:
        """Decodes the new images, and then earlier ones from the last back, while there is room.

        A new image that cannot be used is refused. An earlier one is left out, since refusing it
        would refuse every later turn.
        """
        images: dict[str, Image] = {}
        reasons, room = Reasons(), _PROMPT_BYTES
        newest = [each for each in attachments if each.is_newest]
        earlier = [each for each in reversed(attachments) if not each.is_newest]
        most = max(_count_to_show(len(attachments), self._limits.count), len(newest))
        for count, each in enumerate([*newest, *earlier]):
            if count >= most or room < 0:
                reasons[each.marker] = "only the latest images are shown"
                continue
            result = await self._decoded(each, caller)
            if isinstance(result, Image) and (room := room - len(result.data)) < 0:
                result = f"takes the prompt's images past {_PROMPT_BYTES >> 20} MiB"
            if isinstance(result, Image):
                images[each.marker] = result
            elif each.is_newest:
                raise each.refusal(result)
            else:
                reasons[each.marker] = f"it {result.partition(';')[0]}"
        return images, reasons

    async def _decoded(self, attachment: Attachment, caller: Caller) -> Image | str:
        """Returns the image, or what is wrong with it."""
        if attachment.problem:
            return attachment.problem
        key = await _key(attachment, caller)
        result = self._cache.get(key)
        # A new image gets another try, since a deadline may have passed only under load. An earlier
        # one does not, or it would delay every turn.
        if not result or (isinstance(result, str) and attachment.is_newest):
            task = DecodeImage(attachment.source, self._limits)
            try:
                async with self._permits[caller.scope]:
                    (result,) = (await self._children.run("", None, task)).images
            except RequestError as error:
                result = error.message
        self._remember(key, result)
        return result

    def _remember(self, key: tuple[str | None, bytes], result: Image | str) -> None:
        if earlier := self._cache.pop(key, None):
            self._cached_bytes -= _size(earlier)
        self._cache[key] = result
        self._cached_bytes += _size(result)
        while self._cached_bytes > _CACHE_BYTES:
            self._cached_bytes -= _size(self._cache.popitem(last=False)[1])

    async def close(self) -> None:
        await self._children.close()


def _count_to_show(count: int, limit: int) -> int:
    step = math.ceil(limit * _DROPPED_SHARE)
    return count if count <= limit else limit - (limit - count) % step


async def _key(attachment: Attachment, caller: Caller) -> tuple[str | None, bytes]:
    digest = await anyio.to_thread.run_sync(lambda: hashlib.sha256(attachment.source.encode()))
    return caller.scope, digest.digest()


def _size(result: Image | str) -> int:
    return _ENTRY_BYTES + (len(result.data) if isinstance(result, Image) else 0)
