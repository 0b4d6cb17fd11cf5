"""The entry point of a worker that the local launcher starts."""

from node.process.child import join_parent
from node.process.messages import ToRank
from node.rank.worker import run

run(join_parent(ToRank))
