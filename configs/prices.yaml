# US dollars for a million tokens: [input, output]. Message Batches cost half.
# For another model or rate, add --set price=INPUT,OUTPUT, or --set prices=FILE with lines like these.
claude-fable-5-1: [10, 50]
claude-opus-5-5: [4, 20]
claude-opus-5: [5, 25]
claude-opus-4-6: [5, 25]
claude-sonnet-5-5: [2, 10]
claude-sonnet-5: [2, 10]
claude-sonnet-4-6: [3, 15]
claude-haiku-4-5: [1, 5]
claude-haiku-4-5-20251001: [1, 5]
# Anthropic's documentation gives 30 November 2026 for this model's retirement.
claude-sonnet-4-5: [3, 15]
claude-sonnet-4-5-20250929: [3, 15]
