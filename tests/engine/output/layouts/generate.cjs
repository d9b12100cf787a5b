// Prints the greedy token ids that transformers.js generates from a directory, with the directory's own defaults.
// Usage: node generate.cjs DIRECTORY PROMPT TOKEN_COUNT. NODE_PATH locates the library.
const { AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer, env } = require("@huggingface/transformers");

async function generateTokens(directory, prompt, tokenCount) {
  env.allowRemoteModels = false;
  const config = await AutoConfig.from_pretrained(directory);
  const tokenizer = await AutoTokenizer.from_pretrained(directory);
  const model = await (config.is_encoder_decoder ? AutoModelForSeq2SeqLM : AutoModelForCausalLM).from_pretrained(directory);
  const inputs = tokenizer.apply_chat_template([{ role: "user", content: prompt }], {
    add_generation_prompt: true,
    return_dict: true,
  });
  const tokens = await model.generate({ ...inputs, max_new_tokens: Number(tokenCount), do_sample: false });
  console.log(JSON.stringify(tokens.tolist()[0].map(Number)));
}

generateTokens(...process.argv.slice(2));
