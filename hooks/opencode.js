// OpenCode plugin. One process holds many sessions, and a subagent's session has a parent.
export const Swb = async ({ client, directory }) => {
  const POWER_TOOLS = ["swb_run", "swb_start", "swb_move"];
  // These commands exit, or belong to an editor, so nobody would see a turn that mail started.
  const headless = process.argv.slice(2).some((word) => word === "run" || word === "acp");
  const known = new Map(); // Session id -> promise of { session, agent_id }.
  const lastPrompt = new Map(); // Session -> the agent and model that its user last chose.
  const stopped = new Set(); // Sessions that their user has interrupted or refused, until they type.

  async function meet(id) {
    const info = (await client.session.get({ path: { id } })).data;
    if (info?.parentID) return { session: (await find(info.parentID)).session, agent_id: id };
    const payload = { session_id: id, cwd: info?.directory ?? directory };
    const session = new Session("opencode", payload, headless);
    await session.tell("SessionStart", { source: created.delete(id) ? "startup" : "resume" });
    return { session };
  }
  const created = new Set();
  const find = (id) => known.get(id) ?? known.set(id, meet(id)).get(id);

  async function tell(id, event, fields, show) {
    const { session, agent_id } = await find(id);
    return session.tell(event, { ...fields, agent_id }, show);
  }

  async function rest(id) {
    const { session, agent_id } = await find(id);
    if (agent_id) return;
    await session.tell(stopped.has(session) ? "Interrupt" : "Stop");
    if (stopped.has(session)) return;
    // Without the agent, a session in plan mode would take its turn in build mode.
    if (!lastPrompt.has(session)) return;
    session.wait(async (text) => {
      const body = { ...lastPrompt.get(session), parts: [{ type: "text", text }] };
      await client.session.promptAsync({ path: { id }, body, throwOnError: true });
    });
  }

  async function answered(id, refused) {
    const { session } = await find(id);
    if (refused) stopped.add(session);
    await tell(id, "PermissionResult", { decision: refused ? "rejected" : "approved" });
  }

  async function end(id) {
    const { session, agent_id } = await known.get(id);
    known.delete(id);
    if (!agent_id) await session.end("exit");
  }

  // `swb move` has opened this session, of which no event tells until it is given a prompt.
  async function goOn(id, text) {
    const { session } = await find(id);
    const messages = (await client.session.messages({ path: { id } })).data ?? [];
    const agent = messages.findLast(({ info }) => info.role === "user")?.info.agent;
    // Any agent but the one that only plans might have more rights than this host's default.
    lastPrompt.set(session, agent === "plan" ? { agent } : {});
    if (!text) return rest(id);
    const body = { ...lastPrompt.get(session), parts: [{ type: "text", text }] };
    await client.session.promptAsync({ path: { id }, body });
  }
  const { SWB_SESSION_RESUMED: resumed, SWB_SESSION_PROMPT: firstPrompt } = process.env;
  delete process.env.SWB_SESSION_RESUMED;
  delete process.env.SWB_SESSION_PROMPT;
  if (resumed) goOn(resumed, firstPrompt).catch(() => {});

  return {
    // OpenCode allows any MCP tool unless a rule says otherwise, and its last matching rule wins.
    async config(config) {
      const given = config.permission ?? {};
      const rules = Object.entries(typeof given === "string" ? { "*": given } : given);
      const allowAll = rules.findIndex(([tool, action]) => tool === "*" && action === "allow");
      rules.splice(allowAll + 1, 0, ...POWER_TOOLS.map((tool) => [tool, "ask"]));
      config.permission = Object.fromEntries(rules);
    },

    async event({ event: { type, properties } }) {
      const id = properties?.sessionID;
      if (type === "session.created") created.add(id);
      if (!known.has(id)) return;
      if (type === "session.error" && properties.error?.name === "MessageAbortedError") {
        const { session, agent_id } = await find(id);
        if (!agent_id) stopped.add(session);
      }
      if (type === "permission.asked") await tell(id, "PermissionRequest");
      if (type === "permission.replied") await answered(id, properties.reply === "reject");
      if (type === "question.rejected") await answered(id, true);
      if (type === "session.idle") await rest(id);
      if (type === "session.compacted") await tell(id, "SessionStart", { source: "compact" });
      if (type === "session.deleted") await end(id);
    },

    async "chat.message"({ sessionID, variant }, { message, parts }) {
      const { session, agent_id } = await find(sessionID);
      if (agent_id) return;
      // A background subagent's result comes as a prompt with nothing typed in it.
      const source = parts.every((part) => part.synthetic) ? "program" : undefined;
      if (!source) stopped.delete(session);
      lastPrompt.set(session, { agent: message.agent, model: message.model, variant });
      const prompt = parts.map((part) => part.text ?? "").join("\n");
      const fields = { prompt, source, model: message.model?.modelID };
      await session.tell("UserPromptSubmit", fields, (text) => {
        const id = `${parts.at(-1).id}swb`; // Parts are kept in the order of their ids.
        parts.push({ id, sessionID, messageID: message.id, type: "text", text, synthetic: true });
      });
    },

    async "tool.execute.before"({ tool, sessionID }, { args }) {
      if (tool.startsWith("swb_")) args.swb_session = (await find(sessionID)).session.id;
      if (!["edit", "write", "apply_patch"].includes(tool)) return;
      const tool_input = { file_path: args.filePath, command: args.patchText };
      const refusal = await tell(sessionID, "PreToolUse", { tool_name: tool, tool_input });
      if (refusal) throw new Error(refusal);
    },

    async "tool.execute.after"({ sessionID }, output) {
      if (!output) return;
      await tell(sessionID, "PostToolUse", {}, (text) => {
        // An MCP result is shortened after this hook, from its end.
        if (Array.isArray(output.content)) output.content.unshift({ type: "text", text });
        else output.output += `\n\n${text}`;
      });
    },

    async "shell.env"({ sessionID }, { env }) {
      if (sessionID) env.OPENCODE_SESSION_ID = (await find(sessionID)).session.id;
    },

    async dispose() {
      await Promise.all([...known.keys()].map(end));
    },
  };
};
