"""An OpenAI-compatible endpoint, every fault of which becomes a `Failure`."""

import json
import os
from typing import Annotated, TypeVar

from pydantic import BaseModel, Field, ValidationError

from opsarena.imports import require_extra
from opsarena.settings import Count, Natural, Positive, Url, settings

Model = TypeVar("Model", bound=BaseModel)


@settings
class EndpointSettings:
    url: Url
    model: str
    judge: str | None = None  # another model at the same endpoint
    key_variable: Annotated[str, Field(pattern=r"^[A-Z_][A-Z0-9_]*$")] = "OPENAI_API_KEY"  # its name, never the key
    max_tokens: Count = 400
    timeout: Positive = 120.0
    retries: Natural = 2


class Failure(Exception):
    """The server's own words are never kept, since they may quote the key."""

    def __init__(self, kind: str, reply: str | None = None) -> None:
        super().__init__(kind)
        self.kind, self.reply = kind, reply


class Endpoint:
    def __init__(self, settings: EndpointSettings) -> None:
        require_extra("live", "openai")
        import openai

        self.settings, self._key = settings, os.environ.get(settings.key_variable, "").strip()
        self._client = openai.OpenAI(
            base_url=settings.url,
            api_key=self._key or "none",  # a local server wants none, but the client insists
            timeout=settings.timeout,
            max_retries=settings.retries,
        )

    def ask(self, role: str, request: str, model: str | None = None) -> str:
        import openai

        try:
            completion = self._client.chat.completions.create(
                model=model or self.settings.model,
                messages=[{"role": "system", "content": role}, {"role": "user", "content": request}],
                max_tokens=self.settings.max_tokens,
                temperature=0,
            )
            reply = (completion.choices[0].message.content or "").strip()
        except openai.APITimeoutError:
            raise Failure("time-out") from None
        except openai.RateLimitError:
            raise Failure("rate limit") from None
        except openai.APIStatusError as error:
            raise Failure(f"HTTP status {error.status_code}") from None
        except openai.APIConnectionError:
            raise Failure("no connection") from None
        except (openai.APIError, ValueError, AttributeError, IndexError, TypeError):
            raise Failure("not a chat completion") from None
        if not reply:
            raise Failure("empty reply")
        reply = reply.encode(errors="replace").decode()  # JSON can spell half of a character
        return reply.replace(self._key, "[key]") if self._key else reply

    def ask_for(self, form: type[Model], role: str, request: str, model: str | None = None) -> Model:
        """The first JSON object in the reply, which may stand in prose or a code fence."""
        reply = self.ask(role, request, model)
        try:
            return form.model_validate(json.JSONDecoder().raw_decode(reply, reply.index("{"))[0])
        except ValidationError:
            raise Failure("JSON of the wrong form", reply) from None
        except (ValueError, RecursionError):
            raise Failure("bad JSON", reply) from None
