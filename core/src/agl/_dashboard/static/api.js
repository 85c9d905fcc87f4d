// Calls the server, with its token if we have been given one.

export async function api(path, body) {
  const token = sessionStorage.getItem("agl-token");
  const headers = { "Content-Type": "application/json", ...(token && { Authorization: `Bearer ${token}` }) };
  const response = await fetch(path, { method: body ? "POST" : "GET", headers, body: body && JSON.stringify(body) });
  const text = await response.text();
  if (!response.ok) throw Object.assign(new Error(JSON.parse(text).error.message), { status: response.status });
  return text;
}
