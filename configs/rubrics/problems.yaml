# Not a grade: the judge writes the problems that the reasoning traces start from (appendix F.2).
judge: claude-sonnet-4-6
max_tokens: 600
prompt: |
  You are writing problem $number in a collection on the topic: $category. Choose a setting and
  numbers that the other problems in the collection are unlikely to share.

  It must take several steps of reasoning, hold all the facts needed to solve it, and have exactly
  one right answer. Write only the problem: no title, hint or solution.
answers:
  problem: {}
