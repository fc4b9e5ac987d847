"""Makes mypy refuse `message.get("typo")` and `"typo" in message`, which it accepts of any TypedDict."""

from mypy.nodes import StrExpr
from mypy.plugin import Plugin
from mypy.plugins.default import DefaultPlugin
from mypy.types import TypedDictType

_PROTOCOL = "gpumatrix.agent.protocol"


class MessageFields(Plugin):
    def get_method_hook(self, fullname):
        if not fullname.startswith("typing.") or not fullname.endswith((".get", ".__contains__")):
            return None
        usual = DefaultPlugin(self.options).get_method_hook(fullname)

        def check(call):
            message, key = call.type, call.args[0][0] if call.args and call.args[0] else None
            is_message = isinstance(message, TypedDictType) and message.fallback.type.module_name == _PROTOCOL
            # Any message's field will do: the members of a union come here one by one.
            if is_message and isinstance(key, StrExpr) and key.value not in _fields(call.api.modules[_PROTOCOL]):
                errors = call.api.errors
                filters, errors._watchers = errors._watchers, []  # mypy drops the errors of `in`, and tries iteration
                call.api.fail(f'No message has the field "{key.value}"', call.context)
                errors._watchers = filters
            return usual(call) if usual else call.default_return_type

        return check


def _fields(module):
    types = (getattr(symbol.node, "typeddict_type", None) for symbol in module.names.values())
    return {field for message in types if message for field in message.items}


def plugin(version):
    return MessageFields
