# US dollars for a million tokens: [input, output]. Message Batches cost half.
# For another model, or another rate, add --set price=INPUT,OUTPUT.
claude-sonnet-4-6: [3, 15]
claude-sonnet-4-5: [3, 15]
claude-sonnet-4-5-20250929: [3, 15]
claude-haiku-4-5: [1, 5]
claude-haiku-4-5-20251001: [1, 5]
