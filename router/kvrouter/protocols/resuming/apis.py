"""Which APIs' streams can be resumed."""

from kvrouter.protocols.chat import ChatRequest
from kvrouter.protocols.completions import CompletionRequest
from kvrouter.protocols.messages import MessagesRequest
from kvrouter.protocols.request import ApiRequest
from kvrouter.protocols.responses import ResponsesRequest
from kvrouter.protocols.resuming.broken import BrokenAnswer
from kvrouter.protocols.resuming.choices import BrokenChoices
from kvrouter.protocols.resuming.messages import BrokenMessage
from kvrouter.protocols.resuming.responses import BrokenResponse

RESUMABLE: dict[type[ApiRequest], type[BrokenAnswer]] = {
    ChatRequest: BrokenChoices,
    CompletionRequest: BrokenChoices,
    MessagesRequest: BrokenMessage,
    ResponsesRequest: BrokenResponse,
}
