"""Has a prompt's images decoded, and remembers the results: a chat resends them in every turn."""

import base64
import hashlib
from asyncio import Semaphore
from collections import OrderedDict, defaultdict

import anyio
from msgspec.structs import replace

from common.errors import RequestError
from common.protocol.card import VISION, ModelCard
from common.protocol.images import Image
from gateway.attachments import Attachment, with_notes
from gateway.auth.keys import Caller
from gateway.config import ImageLimits
from gateway.prompt.pool import CHILDREN, EncoderPool
from gateway.prompt.tasks import DecodeImage
from gateway.request import ChatPrompt, Prompt, RawPrompt

_TIME_LIMIT_SECONDS = 20.0
_CACHE_BYTES = 128 * 2**20
_ENTRY_BYTES = 1024


class ImageDecoder:
    def __init__(self, limits: ImageLimits) -> None:
        self._limits = limits
        # Children of its own, which start with the first image. No prompt waits behind a photo.
        self._children = EncoderPool(_TIME_LIMIT_SECONDS)
        self._permits = defaultdict[str | None, Semaphore](lambda: Semaphore(CHILDREN))
        # By API key and the hash of a source, least recently used first.
        self._cache = OrderedDict[tuple[str | None, bytes], Image | str]()
        self._cached_bytes = 0

    async def take_out(
        self, prompt: Prompt, card: ModelCard, caller: Caller
    ) -> tuple[Prompt, dict[str, Image]]:
        """Returns the prompt without its images' data, and the images by marker.

        A new image that cannot be used is refused. An earlier one becomes a note, since refusing it
        would refuse every later turn.
        """
        if not isinstance(prompt, ChatPrompt | RawPrompt) or not prompt.images:
            return prompt, {}
        newest = [each for each in prompt.images if each.is_newest]
        can_see, most = VISION in card.abilities, self._limits.count
        if newest and not can_see:
            problem = f"is an image, and {card.name} reads only text"
            raise newest[0].refusal(problem, "unsupported")
        if newest[most:]:
            raise newest[most].refusal(f"is one more than the {most} allowed (--max-images)")
        images: dict[str, Image] = {}
        reasons: dict[str, str] = {}  # for leaving out, by marker
        earlier = [each for each in reversed(prompt.images) if not each.is_newest]
        for count, each in enumerate([*newest, *earlier]):
            if not can_see:
                reasons[each.marker] = "this model reads only text"
            elif count >= most:
                reasons[each.marker] = f"only the last {most} are shown"
            elif isinstance(result := await self._decoded(each, caller), Image):
                images[each.marker] = result
            elif each.is_newest:
                raise each.refusal(result)
            else:
                reasons[each.marker] = f"it {result.partition(';')[0]}"
        kept = [replace(each, source="") for each in prompt.images if each.marker in images]
        if isinstance(prompt, ChatPrompt) and reasons:
            messages = [m | {"content": with_notes(m["content"], reasons)} for m in prompt.messages]
            prompt = replace(prompt, messages=messages)
        return replace(prompt, images=kept), images

    async def shrunk(self, attachments: list[Attachment], caller: Caller) -> list[Attachment]:
        """Returns a chat's attachments with the data that a worker would get, for storing."""
        result = list(attachments)
        for index in range(len(result))[-self._limits.count :]:
            if isinstance(image := await self._decoded(result[index], caller), Image):
                result[index] = replace(result[index], source=base64.b64encode(image.data).decode())
                self._remember(await _key(result[index], caller), image)
        return result

    async def _decoded(self, attachment: Attachment, caller: Caller) -> Image | str:
        """Returns the image, or what is wrong with it."""
        if attachment.problem:
            return attachment.problem
        key = await _key(attachment, caller)
        if not (result := self._cache.get(key)):
            task = DecodeImage(attachment.source, self._limits)
            try:
                async with self._permits[caller.scope]:
                    (result,) = (await self._children.run("", None, task)).images
            except RequestError as error:
                result = error.message
                if error.code != "invalid_image":  # a deadline may have passed only under load
                    return result
        self._remember(key, result)
        return result

    def _remember(self, key: tuple[str | None, bytes], result: Image | str) -> None:
        if key not in self._cache:
            self._cache[key] = result
            self._cached_bytes += _size(result)
        self._cache.move_to_end(key)
        while self._cached_bytes > _CACHE_BYTES:
            self._cached_bytes -= _size(self._cache.popitem(last=False)[1])

    async def close(self) -> None:
        await self._children.close()


async def _key(attachment: Attachment, caller: Caller) -> tuple[str | None, bytes]:
    digest = await anyio.to_thread.run_sync(lambda: hashlib.sha256(attachment.source.encode()))
    return caller.scope, digest.digest()


def _size(result: Image | str) -> int:
    return _ENTRY_BYTES + (len(result.data) if isinstance(result, Image) else 0)
