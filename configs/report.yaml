# The report's own words: a title and an opening for each suite's page, and a caption for each
# figure, which keeps its number in the paper.
pages:
  core:
    title: Reconstruction
    about: How much of the held-out activations each dictionary keeps, and how much of the model's
      prediction survives when its reconstruction takes their place.
  denoising:
    title: Denoising
    about: On synthetic data, whether a code recovers hidden states from their noisy firings.
  coupling:
    title: Coupling
    about: On synthetic data, whether the atoms are the hidden chains or only their emissions.
  probing:
    title: Probing
    about: How well a linear probe on a few features tells a text's label.
  preference:
    title: Preference
    about: The features that separate rejected from chosen responses, and how many merely follow
      their length.
  backtracking:
    title: Backtracking
    about: Whether features foretell a reasoning model's backtracking, and whether steering with
      one induces it.
  misalignment:
    title: Misalignment
    about: Whether features detect a fine-tuned model's misaligned answers, and whether steering
      with one changes them.
  features:
    title: Autointerp
    about: How far features depend on several positions and on their order, and what a model says
      that they mean. The feature browser has each one.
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
