"""What every protocol shares: a conversation or a prompt in, and a stream of events out.

A route reads its `body`, takes a place in a model's queue through its `admission`,
says what it asks as a `Conversation` and `Options`, gets a `Choice` for each reply,
and answers with a `GeneratingResponse`, whose `Translator` puts the `events` in the protocol's own shape.
"""
