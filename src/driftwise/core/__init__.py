"""The adapter contract, declared state, execution, and the parts that methods share."""
