"""What every protocol shares: a conversation or a prompt in, and a stream of events out.

A route reads its `body`, and takes a place in a model's queue through its `admission`. It says what it asks
as a `Conversation` and `Options`, and gets a `Choice` for each reply. It answers with a `GeneratingResponse`,
whose `Translator` puts the `events` in the protocol's own shape.
"""
