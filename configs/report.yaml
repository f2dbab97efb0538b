# A caption for each figure, which keeps its number in the paper.
captions:
  figure-1c: Each architecture on each task
  figure-2: Recovery of hidden structure
  figure-3: Probing scores
  figure-4a: Inducing backtracking
  figure-4b: Detecting backtracking
  figure-5a: Steering alignment
  figure-5b: Detecting misalignment
  figure-6: Probing, task by task
  figure-7: Probing against the number of features
  figure-8: Alignment against coherence
  figure-9: Alignment over magnitudes
  figure-10: Meaning or length
  figure-11: Backtracking over magnitudes
  figure-12: An example
  figure-13: Training curves
  figure-14: Rescued answers
  figure-15: Coherence and backtracking
  figure-16: Clusters of explanations
  figure-17: The feature that each token has most to itself
  span-survival: Which features are temporal
