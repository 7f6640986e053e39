"""Posts the outbox's notices to the operator's URLs, as Standard Webhooks specifies."""

import asyncio
import base64
import hashlib
import hmac
import random
import time
from collections.abc import Sequence
from contextlib import suppress

import httpx

from shardmill.client.connection import NO_PROXY
from shardmill.jobs.chores import rest, surviving
from shardmill.jobs.job_view import Record
from shardmill.jobs.logs import log
from shardmill.jobs.outbox import Outbox
from shardmill.jobs.secrets import keep_secret, redact
from shardmill_workers import __version__
from shardmill_workers.errors import UsageError

_ANSWER_SECONDS = 15
_LOOK_SECONDS = 1
_LONGEST_PAUSE_SECONDS = 600
_SHORTEST_KEY = 24
_MAKE_A_SECRET = 'set SHARDMILL_WEBHOOK_SECRET to "whsec_$(openssl rand -base64 32)"'


def _key(secret: str) -> bytes:
    with suppress(ValueError):
        text = secret.removeprefix("whsec_")
        key = base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
        if len(key) >= _SHORTEST_KEY:
            return key
    raise UsageError(f"a webhook's secret is base64 of 24 bytes or more; {_MAKE_A_SECRET}")


class Webhook:
    """Its URL is never stored or shown: the path is often all that guards a receiver."""

    def __init__(self, url: str, secrets: Sequence[str]) -> None:
        try:
            self._url = parsed = httpx.URL(url)
            is_sound = parsed.scheme in ("http", "https") and parsed.host
        except (httpx.InvalidURL, UnicodeError):
            is_sound = False
        if not is_sound or (parsed.port or 0) >= 1 << 16:
            raise UsageError("--webhook takes a URL such as https://ci.example/hooks/shardmill")
        if not secrets:
            raise UsageError(f"--webhook needs a secret to sign with; {_MAKE_A_SECRET}")
        self._keys = list(map(_key, secrets))
        self.name = hashlib.sha256(url.encode()).hexdigest()[:32]
        keep_secret([url, *secrets])

    async def deliver_forever(self, outbox: Outbox) -> None:
        news, agent = outbox.news[self.name], {"User-Agent": f"shardmill/{__version__}"}
        async with httpx.AsyncClient(headers=agent, mounts=NO_PROXY, timeout=None) as http:
            while True:
                with surviving("posting to a webhook"):
                    while await self._deliver_one(http, outbox):
                        pass
                await rest(news, _LOOK_SECONDS)

    async def _deliver_one(self, http: httpx.AsyncClient, outbox: Outbox) -> bool:
        """Return whether to go straight on to the next."""
        notice = await outbox.take(self.name, 2 * _ANSWER_SECONDS)
        if notice is None:
            return False
        pause = 2.0 ** min(notice["tries"] - 1, 10) * random.uniform(0.8, 1.2)
        try:
            answer = await self._post(http, notice)
        except (httpx.HTTPError, TimeoutError) as error:
            fault = redact(str(error)) or "no answer in time"
        else:
            if answer.is_success:
                await outbox.remove(notice)
                return True
            fault = f"status {answer.status_code}"
            if (asked := answer.headers.get("Retry-After", "")).isdecimal():
                pause = max(pause, float(asked))
        pause = min(pause, _LONGEST_PAUSE_SECONDS)
        message = "the webhook at %s did not take the notice (%s); trying again in %.0f s"
        place = self._url.netloc.decode()
        log.warning(message, place, fault, pause, extra={"job_id": notice["job_id"]})
        await outbox.postpone(notice, pause)
        return False

    async def _post(self, http: httpx.AsyncClient, notice: Record) -> httpx.Response:
        body, now = notice["body"].encode(errors="replace"), str(int(time.time()))
        signed = f"{notice['id']}.{now}.".encode() + body
        digests = (base64.b64encode(hmac.digest(key, signed, "sha256")) for key in self._keys)
        headers = {
            "Content-Type": "application/json",
            "webhook-id": notice["id"],
            "webhook-timestamp": now,
            "webhook-signature": " ".join(f"v1,{digest.decode()}" for digest in digests),
        }
        # Streamed, so that the answer's body, which may be endless, is not read.
        posting = http.stream("POST", self._url, content=body, headers=headers)
        async with asyncio.timeout(_ANSWER_SECONDS), posting as answer:
            return answer
