# Short names for Hub models.
gemma-2-2b: google/gemma-2-2b
gemma-2-2b-it: google/gemma-2-2b-it
llama-3.1-8b: meta-llama/Llama-3.1-8B
deepseek-r1-distill-llama-8b: deepseek-ai/DeepSeek-R1-Distill-Llama-8B
qwen2.5-7b-instruct: Qwen/Qwen2.5-7B-Instruct
pythia-70m-deduped: EleutherAI/pythia-70m-deduped
gpt2: openai-community/gpt2
distilgpt2: distilbert/distilgpt2
smollm2-135m-instruct: HuggingFaceTB/SmolLM2-135M-Instruct
smollm2-360m-instruct: HuggingFaceTB/SmolLM2-360M-Instruct
