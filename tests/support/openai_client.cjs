// Calls the server with OpenAI's Node client, and prints the results as JSON.
const [clientPath, baseURL, apiKey, image, mask] = process.argv.slice(2);
const { OpenAI, toFile } = require(clientPath);

async function main() {
  const openai = new OpenAI({ baseURL, apiKey, maxRetries: 0 });
  const decodeFile = (base64) => toFile(Buffer.from(base64, "base64"), "image.png", { type: "image/png" });
  const getImages = (response) => response.data.map((entry) => entry.b64_json);
  const getErrorName = (promise) => promise.then(() => null, (error) => error.constructor.name);
  const request = { prompt: "a fox", seed: 1 };
  const editRequest = { ...request, image: [await decodeFile(image)], mask: await decodeFile(mask) };
  const results = {
    models: (await openai.models.list()).data.map((model) => model.id),
    generations: getImages(await openai.images.generate({ ...request, n: 2 })),
    edits: getImages(await openai.images.edit(editRequest)),
    variations: getImages(await openai.images.createVariation({ seed: 1, image: await decodeFile(image) })),
    events: [],
  };
  for await (const event of await openai.images.generate({ ...request, steps: 500, stream: true, partial_images: 1 })) {
    results.events.push(event.type);
  }
  // This request fills the queue until it is aborted.
  const longStream = await openai.images.generate({ ...request, n: 64, steps: 1000, stream: true });
  results.errors = [
    await getErrorName(openai.images.generate({ ...request, size: "1024x1024" })),
    await getErrorName(new OpenAI({ baseURL, apiKey: "wrong" }).models.list()),
    await getErrorName(openai.images.generate({ ...request, n: 64 })),
  ];
  longStream.controller.abort();
  console.log(JSON.stringify(results));
}

main();
