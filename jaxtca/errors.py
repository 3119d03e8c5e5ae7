"""The exception for input that cannot be analysed."""

from jaxtca.messages import Message, MessagePart


class InputError(ValueError):
    """Input that cannot be analysed. The message names the cause and, if there is one, the remedy.

    Attributes:
        message: The text, with the parameters that it refers to.

    Example:
        >>> try:
        ...     jaxtca.simulate(n_sites=0)
        ... except jaxtca.InputError as error:
        ...     print(error.message.parameter_names)
        ('n_sites',)
    """

    def __init__(self, *parts: MessagePart) -> None:
        self.message = Message(*parts)
        super().__init__(self.message)
